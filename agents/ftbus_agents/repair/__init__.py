"""The repair controller (`ftbus reset-controller`): decides what is reset, rebooted or isolated.

docs/reference/repairs.md gives its rules. Start reading at `planner.py`, which makes one
pass over the nodes that have changed. For each node it calls, in this order:

- `nodeview.py`, which sorts the node's problems and conditions by reset group;
- `isolation.py`, which takes out of service the chips that resets will not mend;
- `node_repair.py`, which takes the node one step through the reboot, power cycle or burn-in that
  `ladder.py` chooses, with the record of `node_history.py`;
- `reset.py`, which takes each group one step through its reset, with the budgets and the
  cool-down of `history.py`. These two share `handshake.py`, and `asks.py` for operators' requests;
- `pages.py`, which calls a person for what automation cannot mend, and has `endings.py` say why
  a page is over. `node_pages.py` does the same for the faults of a node, and for outages, and
  `repair_pages.py` for a reboot or a burn-in that has failed. `page_details.py` adds to each page
  its faults, its jobs and what was tried;
- `repeats.py`, which flags, avoids and holds a node for the incidents that `incidents.py` counts.

Two judgements need the whole fleet, and come first: `verdicts.py` blames a job that has raised one
code on many chips, and `breaker.py` pauses everything when too many nodes have faults.
`reconcile.py` is what all of them are given to work with, and `settings.py` has the flags. Only
`commands.py`, `metrics.py`, `bmcs.py` and `power.py` do I/O. That last calls the BMCs of the file
that `bmcs.py` reads. The node carries out every other order, in `node/remedies/`.
"""
