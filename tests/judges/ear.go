package main

import (
	"bytes"
	"fmt"
	"sort"
	"strings"

	"github.com/lestrrat-go/jwx/v2/jwa"
	"github.com/lestrrat-go/jwx/v2/jwk"
	"github.com/lestrrat-go/jwx/v2/jws"
	"github.com/veraison/ear"
)

// verifyResult checks a token under the key that its `kid` names, and lists its submodules by name.
func verifyResult(arguments []string, input []byte) ([]byte, error) {
	if len(arguments) != 1 {
		return nil, errUsage
	}
	keys, err := jwk.ReadFile(arguments[0])
	if err != nil {
		return nil, err
	}
	token := bytes.TrimSpace(input)
	message, err := jws.Parse(token)
	if err != nil {
		return nil, err
	}
	var id string
	if signatures := message.Signatures(); len(signatures) == 1 {
		id = signatures[0].ProtectedHeaders().KeyID()
	}
	key, found := keys.LookupKeyID(id)
	if id == "" || !found {
		return nil, fmt.Errorf("the token's kid %q names no key of the set", id)
	}
	var result ear.AttestationResult
	if err := result.Verify(token, jwa.ES256, key); err != nil {
		return nil, err
	}
	// Verify only fills the result in. Writing it out applies the library's rules, such as its profile.
	if _, err := result.MarshalJSON(); err != nil {
		return nil, err
	}
	var lines []string
	for name, appraisal := range result.Submods {
		lines = append(lines, fmt.Sprintf("%s %s\n", name, appraisal.Status))
	}
	sort.Strings(lines)
	return []byte(strings.Join(lines, "")), nil
}
