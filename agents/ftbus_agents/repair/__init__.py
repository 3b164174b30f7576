"""The repair controller (`ftbus reset-controller`): decides which chips are reset or isolated.

docs/resets.md gives its rules as users see them. Start reading at `planner.py`, which makes one
pass over the nodes that have changed. For each node it calls, in this order:

- `nodeview.py`, which sorts the node's problems and conditions by reset group;
- `isolation.py`, which takes out of service the chips that resets will not mend;
- `handshake.py`, which takes each group one step through request, order and result, with the
  budgets and the cool-down of `history.py`;
- `pages.py`, which calls a person for what automation cannot mend, and has `endings.py` say why
  a page is over.

Two judgements need the whole fleet, and come first: `verdicts.py` blames a job that has raised one
code on many chips, and `breaker.py` pauses everything when too many nodes have faults.
`reconcile.py` is what all of them are given to work with. Only `commands.py` and `metrics.py` do
I/O. The node carries out an order in `node/remedies/`.
"""
