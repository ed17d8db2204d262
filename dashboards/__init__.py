"""The source of the chart's Grafana dashboards. `python -m dashboards` writes them.

They are in the classic format, which old and new Grafanas both read, though the SDK now prefers another.
"""
