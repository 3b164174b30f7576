"""MindCluster's ConfigMaps: reading those of Huawei's device plugin, and standing in for it."""
