package rdma

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmamsgr/rdmamsgr/config"
)

// security is the user's TLS settings, made mutual and held to version 1.3.
type security struct{ base *tls.Config }

func newSecurity(cfg *config.Config) (*security, error) {
	if cfg.TLS == nil {
		return nil, nil
	}
	c := cfg.TLS.Clone()
	verifiesItself := c.VerifyPeerCertificate != nil || c.VerifyConnection != nil
	switch {
	case cfg.Ceph:
		return nil, errors.New("config: Ceph's clients cannot use TLS, and with TLS no plain text is accepted; drop Ceph or TLS")
	case len(c.Certificates) == 0 && c.GetCertificate == nil && c.GetClientCertificate == nil:
		return nil, errors.New("config: TLS is mutual, so it needs this end's certificate in Certificates")
	case c.InsecureSkipVerify && !verifiesItself:
		return nil, errors.New("config: TLS with InsecureSkipVerify needs VerifyConnection or VerifyPeerCertificate")
	case c.RootCAs == nil && !c.InsecureSkipVerify:
		return nil, errors.New("config: TLS needs RootCAs, or any holder of a public certificate would be a peer")
	}
	if c.ClientCAs == nil {
		c.ClientCAs = c.RootCAs
	}
	c.ClientAuth = tls.RequireAndVerifyClientCert
	if c.ClientCAs == nil {
		c.ClientAuth = tls.RequireAnyClientCert // the callback decides
	}
	c.MinVersion = tls.VersionTLS13
	c.SessionTicketsDisabled, c.DynamicRecordSizingDisabled = true, true
	return &security{base: c}, nil
}

// towards is the settings for dialling host, or for accepting if host is empty.
func (s *security) towards(host string) *tls.Config {
	if host == "" || s.base.ServerName != "" {
		return s.base
	}
	c := s.base.Clone()
	c.ServerName = host
	return c
}

// permit applies the Insecure rule to a resolved address.
func (s *Stack) permit(ip netip.Addr) error {
	if s.security != nil || s.cfg.Insecure || ip.Unmap().IsLoopback() {
		return nil
	}
	what := "a wildcard address"
	if ip.IsValid() && !ip.IsUnspecified() {
		what = ip.Unmap().String()
	}
	return fmt.Errorf("%w: %s is not loopback; configure TLS, or on a trusted network set Insecure (--insecure)", ErrInsecure, what)
}
