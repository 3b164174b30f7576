"""The MQTT bridge: events and open conditions out, alarms in. Start at bridge.py."""
