"""`ftbus backtest`: a fault history, replayed through the real cores on a virtual clock.

    history + assumptions ──► scenario ──┐
                         configuration ──┴► replay ──► result ──► terminal, JSON, page

Only what ftbus does not own is played: chips, jobs, a cluster manager, and people.
"""
