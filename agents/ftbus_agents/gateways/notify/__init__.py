"""`ftbus notify`, which tells people and their tools of each page, and of its end.

`commands.py` makes one destination for each URL, and runs a `dispatcher.py` for each. A dispatcher
reads the pages from a durable subscription of its own, and retries until its destination has taken
them, so one that is down delays no other and misses nothing.

    notice.py        a page or its end, and its text
    destination.py   what a dispatcher needs of a destination
    http.py          the destinations for programs: a webhook, and Alertmanager
    messaging.py     the destination for people, through Apprise; it groups a storm
    metrics.py       what waits, and what was delivered
"""
