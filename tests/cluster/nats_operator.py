"""A NATS operator, its account and its users, as `nsc` would make them."""

import base64
import json
import os

import nkeys

NO_LIMITS = dict.fromkeys(("subs", "data", "payload", "conn"), -1)
JETSTREAM = dict.fromkeys(("mem_storage", "disk_storage", "streams", "consumer"), -1)


def new_key(kind):
    return nkeys.from_seed(bytearray(nkeys.encode_seed(os.urandom(32), kind)))


def jwt(issuer, subject, claims, expires=0):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode()}
    header = {"typ": "JWT", "alg": "ed25519-nkey"}
    body = {**names, "exp": expires, "nats": {**claims, "version": 2}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in (header, body))
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


class Operator:
    """`config` makes a server trust it, and no other."""

    def __init__(self):
        own = new_key(nkeys.PREFIX_BYTE_OPERATOR)
        system, self._account = (new_key(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(2))
        accounts = {
            key.public_key.decode(): jwt(own, key, {"type": "account", "limits": limits})
            for key, limits in ((system, NO_LIMITS), (self._account, NO_LIMITS | JETSTREAM))
        }
        self.config = f"""
            operator: "{jwt(own, own, {"type": "operator"})}"
            system_account: {system.public_key.decode()}
            resolver: MEMORY
            resolver_preload: {json.dumps(accounts)}"""

    def creds(self, expires=0, seed=None):
        """A new user's .creds file."""
        user = new_key(nkeys.PREFIX_BYTE_USER)
        parts = {
            "NATS USER JWT": jwt(self._account, user, {"type": "user", **NO_LIMITS}, expires),
            "USER NKEY SEED": seed or bytes(user.seed).decode(),
        }
        return "\n".join(
            f"-----BEGIN {name}-----\n{text}\n------END {name}------\n"
            for name, text in parts.items()
        )
