// Command nsvsm-judge puts other projects' libraries before the tests: Google's go-sev-guest, and Veraison's
// corim and ear. Each subcommand reads standard input, and none uses the network.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
)

const usage = `usage: nsvsm-judge SUBCOMMAND, with the input on standard input
  verify [OPTIONS] ROOT_FILE  verifies a report that is followed by its certificate table
  convert FORM                writes the same in another of go-sev-guest's forms
  corim-check                 validates a CoRIM, and prints its reference values
  corim-write [OPTIONS]       writes a CoRIM for the measurement that it is given in hex
  ear JWKS_FILE               verifies an attestation result, and prints each submodule's status`

var errUsage = errors.New(usage)

var subcommands = map[string]func(arguments []string, input []byte) ([]byte, error){
	"verify":      verifyReport,
	"convert":     convertReport,
	"corim-check": checkCorim,
	"corim-write": writeCorim,
	"ear":         verifyResult,
}

func run(arguments []string) error {
	if len(arguments) == 0 || subcommands[arguments[0]] == nil {
		return errUsage
	}
	input, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	output, err := subcommands[arguments[0]](arguments[1:], input)
	if err != nil {
		return err
	}
	_, err = os.Stdout.Write(output)
	return err
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		if errors.Is(err, errUsage) {
			os.Exit(2)
		}
		os.Exit(1)
	}
}
