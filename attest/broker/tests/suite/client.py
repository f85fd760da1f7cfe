"""A KBS client that shares no code with the broker. The test that runs it supplies the evidence."""

import hashlib
import http.client
import json
import socket
import ssl
import sys

from jwcrypto import jwe, jwk, jwt

job, port, certificate = sys.argv[1:]
context = ssl.create_default_context(cafile=certificate)


def ask(path, body=None, **headers):
    link = http.client.HTTPSConnection("127.0.0.1", int(port), context=context)
    link.request(
        "GET" if body is None else "POST", path, body and json.dumps(body), headers
    )
    answer = link.getresponse()
    assert answer.status == 200, answer.read()
    return answer.headers, answer.read().decode()


def exchange():
    headers, challenge = ask(
        "/kbs/v0/auth", {"version": "0.4.0", "tee": "snp", "extra-params": {}}
    )
    cookie = headers["Set-Cookie"].split(";")[0]
    key = jwk.JWK.generate(kty="EC", crv="P-256")
    public = key.export_public(as_dict=True) | {"alg": "ECDH-ES+A256KW"}
    data = {"nonce": json.loads(challenge)["nonce"], "tee-pubkey": public}
    bound = json.dumps(
        data | {"additional-evidence": ""}, sort_keys=True, separators=(",", ":")
    )
    print("attest", hashlib.sha384(bound.encode()).hexdigest(), flush=True)
    evidence = {"primary_evidence": json.load(sys.stdin), "additional_evidence": ""}
    _, answer = ask(
        "/kbs/v0/attest",
        {"runtime-data": data, "tee-evidence": evidence},
        Cookie=cookie,
    )
    token = json.loads(answer)["token"]

    keys = jwk.JWKSet.from_json(ask("/.well-known/jwks.json")[1])
    assert all(key["kid"] == key.thumbprint() and not key.has_private for key in keys)
    checked = jwt.JWT(
        jwt=token,
        key=keys,
        algs=["ES256"],
        check_claims={"exp": None, "iss": "nested-svsm"},
    )
    appraisal = json.loads(checked.claims)["submods"]["cpu0"]
    assert appraisal["ear.veraison.annotated-evidence"]["runtime_data_claims"] == data

    def secret(name, **headers):
        sealed = jwe.JWE(algs=["ECDH-ES+A256KW", "A256GCM"])
        sealed.deserialize(ask(f"/kbs/v0/resource/{name}", **headers)[1], key)
        return sealed.payload.decode()

    return {
        "by_cookie": secret("default/secret/db", Cookie=f"other=1; {cookie}"),
        "by_token": secret("/default/secret/db", Authorization=f"Bearer {token}"),
        "status": appraisal["ear.status"],
    }


def misbehave():
    post = b"POST /kbs/v0/auth HTTP/1.1\r\nHost: broker\r\n"
    chunk = b"400\r\n" + b" " * 1024 + b"\r\n"
    requests = {
        "slow head": post,
        "slow body": post + b"Content-Length: 9\r\n\r\n{",
        "long head": post + b"X: " + b"x" * ((32 << 10) - len(post) - 3),
        "large": post + b"Content-Length: 99999999999\r\n\r\n",
        "endless": post
        + b"Transfer-Encoding: chunked\r\n\r\n"
        + chunk * 1024
        + b"1\r\n ",
        "garbage": b"\x00\xff\r\n\r\n",
        "honest": b"GET /.well-known/jwks.json HTTP/1.1\r\nHost: broker\r\n\r\n",
    }
    links = {}
    for name, request in requests.items():
        link = socket.create_connection(("127.0.0.1", int(port)), timeout=120)
        links[name] = context.wrap_socket(link, server_hostname="localhost")
        links[name].sendall(request)
    return {name: link.recv(12)[9:].decode() for name, link in reversed(links.items())}


print(json.dumps({"exchange": exchange, "misbehave": misbehave}[job]()))
