package main

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"flag"
	"time"

	"github.com/veraison/corim/comid"
	"github.com/veraison/corim/corim"
	cose "github.com/veraison/go-cose"
	"github.com/veraison/swid"
)

// From AMD's profile.
const (
	profile        = "tag:amd.com,2025:snp-corim-profile"
	classByChip    = "1.3.6.1.4.1.3704.3.1"
	keyGuestSvn    = uint64(1)
	keyMeasurement = uint64(641)
)

// checkCorim prints the reference values of all CoMIDs as one list, in Veraison's JSON.
func checkCorim(arguments []string, input []byte) ([]byte, error) {
	if len(arguments) != 0 {
		return nil, errUsage
	}
	var manifest corim.UnsignedCorim
	if err := manifest.FromCBOR(input); err != nil {
		return nil, err
	}
	if err := manifest.Valid(); err != nil {
		return nil, err
	}
	var values []comid.ReferenceValue
	for _, tag := range manifest.Tags {
		var module comid.Comid
		if err := module.FromCBOR(bytes.TrimPrefix(tag, corim.ComidTag)); err != nil {
			return nil, err
		}
		if err := module.Valid(); err != nil {
			return nil, err
		}
		if module.Triples.ReferenceValues != nil {
			values = append(values, *module.Triples.ReferenceValues...)
		}
	}
	return json.Marshal(values)
}

func writeCorim(arguments []string, input []byte) ([]byte, error) {
	options := flag.NewFlagSet("corim-write", flag.ContinueOnError)
	leastSvn := options.Uint64("min-svn", 0, "the lowest GUEST_SVN")
	notAfter := options.Int64("not-after", 0, "the end of its validity, in Unix time")
	signed := options.Bool("signed", false, "signs it with a new key")
	if options.Parse(arguments) != nil || options.NArg() != 0 {
		return nil, errUsage
	}
	measurement, err := hex.DecodeString(string(bytes.TrimSpace(input)))
	if err != nil {
		return nil, err
	}
	digest := comid.MustNewUintMeasurement(keyMeasurement).AddDigest(swid.Sha384, measurement)
	if digest == nil {
		return nil, errors.New("a measurement has 48 bytes")
	}
	values := comid.ReferenceValue{
		Environment:  comid.Environment{Class: comid.NewClassOID(classByChip)},
		Measurements: comid.Measurements{*digest, *comid.MustNewUintMeasurement(keyGuestSvn).SetMinSVN(*leastSvn)},
	}
	module := comid.NewComid().SetLanguage("en").SetTagIdentity("guest", 1).AddReferenceValue(values)
	manifest := corim.NewUnsignedCorim().SetID("judge").AddProfile(profile).AddComid(*module)
	if *notAfter != 0 {
		manifest.SetRimValidity(time.Unix(*notAfter, 0), nil)
	}
	if *signed {
		return sign(manifest)
	}
	return manifest.ToCBOR()
}

func sign(manifest *corim.UnsignedCorim) ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	signer, err := cose.NewSigner(cose.AlgorithmES256, key)
	if err != nil {
		return nil, err
	}
	signed := corim.SignedCorim{UnsignedCorim: *manifest, Meta: *corim.NewMeta().SetSigner("judge", nil)}
	return signed.Sign(signer)
}
