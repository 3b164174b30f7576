"""The Kubernetes back end: it holds a node by tainting it, and moves a job by evicting its pods.

Start at `backend.py`, which joins the other files.

- `api.py` connects to the API server, and `informer.py` keeps a cache of one kind of object.
- `nodes.py` and `pods.py` read those objects, and `attempts.py` groups pods into job attempts.
  `restarts.py` works out who would restart a Volcano Job or an AscendJob. These four do no I/O.
- `actions.py` writes taints, node conditions, evictions and Events.
- `mindcluster/` works beside Huawei's device plugin, or in its place.

Import nothing here: the `ftbus` command must load without lightkube.
"""
