"""A fork server imports this to do once what each new process's guard would do while peers wait."""

import codecs

from ftbus.health import PROBLEM_KINDS

for kind in PROBLEM_KINDS:
    kind.payload.model_rebuild()
codecs.lookup("idna")  # which the first look-up of a host would import
