package main

import (
	"encoding/hex"
	"flag"
	"os"
	"time"

	"github.com/google/go-sev-guest/abi"
	"github.com/google/go-sev-guest/tools/lib/report"
	"github.com/google/go-sev-guest/validate"
	"github.com/google/go-sev-guest/verify"
	"github.com/google/go-sev-guest/verify/trust"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
)

// verifyReport takes the steps of verify.SnpAttestation one by one, since that also demands AMD's name and
// address in each certificate, which a test root does not claim. It then applies validate.SnpAttestation.
func verifyReport(arguments []string, input []byte) ([]byte, error) {
	rules := validate.Options{GuestPolicy: abi.SnpPolicy{SMT: true}, PlatformInfo: &abi.SnpPlatformInfo{}}
	options := flag.NewFlagSet("verify", flag.ContinueOnError)
	options.Func("report-data", "REPORT_DATA in hex", func(text string) (err error) {
		rules.ReportData, err = hex.DecodeString(text)
		return err
	})
	options.Uint64Var(&rules.MinimumLaunchMitigationVector, "min_launch_mit_vector", 0, "bits that must be set")
	options.Uint64Var(&rules.MinimumCurrentMitigationVector, "min_current_mit_vector", 0, "bits that must be set")
	options.BoolVar(&rules.PlatformInfo.AliasCheckComplete, "require_alias_check", false, "demands that bit")
	if options.Parse(arguments) != nil || options.NArg() != 1 {
		return nil, errUsage
	}
	root, err := os.ReadFile(options.Arg(0))
	if err != nil {
		return nil, err
	}
	attestation, err := report.ParseAttestation(input, "bin")
	if err != nil {
		return nil, err
	}
	var authorities trust.ProductCerts
	if err := authorities.Decode(attestation.CertificateChain.AskCert, root); err != nil {
		return nil, err
	}
	vcek, err := trust.ParseCert(attestation.CertificateChain.VcekCert)
	if err != nil {
		return nil, err
	}
	if _, err := vcek.Verify(*authorities.X509Options(time.Now(), abi.VcekReportSigner)); err != nil {
		return nil, err
	}
	if err := verify.SnpProtoReportSignature(attestation.Report, vcek); err != nil {
		return nil, err
	}
	return []byte("verified\n"), validate.SnpAttestation(attestation, &rules)
}

// convertReport writes the forms of go-sev-guest's tools `show` and `attest`, and protobuf's JSON.
func convertReport(arguments []string, input []byte) ([]byte, error) {
	if len(arguments) != 1 {
		return nil, errUsage
	}
	attestation, err := report.ParseAttestation(input, "bin")
	if err != nil {
		return nil, err
	}
	switch arguments[0] {
	case "one-line":
		return prototext.Marshal(attestation)
	case "json":
		return protojson.Marshal(attestation)
	case "report-proto":
		return proto.Marshal(attestation.Report)
	case "report-textproto":
		return prototext.Marshal(attestation.Report)
	case "report-json":
		return protojson.Marshal(attestation.Report)
	default:
		return report.Transform(attestation, arguments[0])
	}
}
