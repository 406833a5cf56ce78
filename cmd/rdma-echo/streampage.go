package main

import (
	"html/template"
	"net/http"

	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// streamPage is the debug page of a server that has streams and no messenger.
func streamPage(stack *rdma.Stack) http.Handler {
	page := template.Must(template.New("").Parse(`<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>rdmamsgr streams</title>
<style>
  :root { color-scheme: light dark; font: 14px system-ui, sans-serif }
  th, td { border-bottom: 1px solid #8884; padding: .35em .7em; text-align: left }
</style>
<h1>Streams: {{len .}}</h1>
<table cellspacing="0">
  <tr><th>Peer<th>Transport<th>Why<th>Credit, bytes<th>Room, bytes<th>Unread, bytes<th>Requests in flight<th>Last error
  {{- range .}}
  <tr><td>{{.Remote}}<td>{{.Transport}}{{if ne .Device "shm"}} {{.Device}}{{end}}{{if .TLS}} with TLS{{end}}<td>{{.Reason}}
    <td>{{.SendCredit}}<td>{{.ReceiveRoom}}<td>{{.Unread}}<td>{{.Inflight}}<td>{{.LastError}}
  {{- end}}
</table>
`))
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_ = page.Execute(w, stack.Conns()) // fails only when the browser has gone
	})
}
