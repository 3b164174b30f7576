"""Watches the chips' own links: their network ports and optics, and the HCCS between them.

- `source.py` decides what to ask, and when. Start there.
- `output.py` parses what hccn_tool prints. HCCS is read by `npu/driver/hccs.py`.
- `history.py` compares each reading with the earlier ones, and `rules.toml` grades what it finds.
- `saved.py` reads a saved transcript of hccn_tool in place of the chips.
"""
