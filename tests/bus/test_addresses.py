from ftbus.wire.addresses import NODE_SOCKET, client_urls


def test_a_client_tries_its_user_s_own_agent_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.delenv("FTBUS_URL", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    agent, broker = (tmp_path / "ftbus" / name for name in ("agent.sock", "broker.sock"))
    assert client_urls(None) == [f"ipc://{path}" for path in (NODE_SOCKET, broker)]
    agent.parent.mkdir()
    agent.touch()
    assert client_urls(None) == [f"ipc://{path}" for path in (NODE_SOCKET, agent, broker)]
    assert client_urls(None, node_socket=False) == [f"ipc://{broker}"]
