package main

import (
	"fmt"

	"github.com/rdmamsgr/rdmamsgr/config"
)

func Example() {
	fmt.Println(run(config.Config{}))
	// Output:
	// connected over shm
	// gRPC: SERVING
	// connected over shm
	// HTTP: 200 OK, hello
	// HTTP: 200 OK, hello
	// <nil>
}
