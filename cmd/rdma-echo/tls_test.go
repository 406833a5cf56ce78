package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// identity writes a self-signed certificate, and returns the flags that use and trust it.
func identity(t *testing.T, name string) string {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		t.Fatal(err)
	}
	key, err := x509.MarshalPKCS8PrivateKey(private)
	if err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(t.TempDir(), name+".pem")
	both := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	if err := os.WriteFile(path, both, 0o600); err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("--tls-cert %s --tls-key %[1]s --tls-ca %[1]s", path)
}

func TestMutualTLS(t *testing.T) {
	member, stranger := identity(t, "member"), identity(t, "stranger")
	s := serve(t, "serve %s", member)
	roundTrip(t, 1e6, "cat %s %s", s.addr, member)
	if s.metric("msgr_received_encrypted_bytes_total") < 1e6 {
		t.Error("the file did not go through TLS")
	}
	command(t, "cat %s %s", s.addr, stranger).expect(exitUnreachable, "certificate")
	command(t, "cat %s", s.addr).expect(exitUnreachable, "TLS")
}
