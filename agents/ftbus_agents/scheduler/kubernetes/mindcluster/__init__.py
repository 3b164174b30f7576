"""Reads and writes the ConfigMaps of MindCluster, Huawei's scheduling stack for Kubernetes.

Where Huawei's device plugin runs, ftbus only reads the plugin's ConfigMaps and keeps out of its
way. Where it does not, `--mindcluster VERSION` has ftbus write them in the plugin's place.

- `plugin.py` tells who wrote a ConfigMap, and which chips the plugin is resetting.
- `deviceinfo.py` builds a node's ConfigMap, and `resetconfig.py` builds a job's two.
- `formats.py` has the JSON encoding and the check codes that all of them use.
- `writer.py` decides when to write, and is the only file here that does I/O.
"""
