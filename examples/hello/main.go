// Hello is the README's example: one messenger calls another.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr"
)

func main() {
	const opShout msgr.Type = 1

	server, err := msgr.New(config.Config{})
	check(err)
	defer server.Close()
	server.Handle(opShout, func(ctx context.Context, r *msgr.Request) error {
		return r.Reply(msgr.Message{Data: bytes.ToUpper(r.Data)})
	})
	addr, err := server.Listen("127.0.0.1:0")
	check(err)

	client, err := msgr.New(config.Config{})
	check(err)
	defer client.Close()
	reply, err := client.Call(context.Background(), addr, msgr.Message{Type: opShout, Data: []byte("hello")})
	check(err)
	fmt.Println(string(reply.Data)) // HELLO
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
