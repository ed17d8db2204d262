"""The kinds of panel that both dashboards are made of, and the frame around them."""

from collections.abc import Mapping, Sequence
from itertools import count
from string import ascii_uppercase
from typing import TypeVar, cast

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.table import Options as TableOptions

Panel = TypeVar("Panel", stat.Panel, table.Panel, timeseries.Panel)
Rows = Mapping[str, Sequence[stat.Panel | table.Panel | timeseries.Panel]]

_SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")


def frame(uid: str, title: str, *, many: bool) -> dashboard.Dashboard:
    """A dashboard with its variables, which choose `many` jobs or one."""

    def variable(name: str, label: str, within: str = "") -> dashboard.QueryVariable:
        # A job that waits for its pods is known only to the operator, and a local one only to its workers.
        series = f'{{__name__=~"gossip_steps_total|gossipjob_wanted_workers"{within}}}'
        choice = (
            dashboard.QueryVariable(name)
            .datasource(_SOURCE)
            .query(f"label_values({series}, {label})")
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.ALPHABETICAL_ASC)
        )
        everything = model.VariableOption(text="All", value="$__all")
        return choice.multi(True).include_all(True).all_value(".+").current(everything) if many else choice

    others = dashboard.DashboardLink("gossipjob").type(model.DashboardLinkType.DASHBOARDS)
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["gossipjob"])
        .link(others.tags(["gossipjob"]).keep_time(True))
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("data source").type("prometheus"))
        .with_variable(variable("namespace", "namespace"))
        .with_variable(variable("job", "gossipjob", ', namespace=~"$namespace"'))
    )


def fill(board: dashboard.Dashboard, rows: Rows) -> model.Dashboard:
    ids = count(1)
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            board.with_panel(panel.id(next(ids)))
    built = board.build()
    # The SDK gives every variable an interval's settings, which Grafana's schema does not have.
    for variable in built.templating.list_val or []:
        variable.auto = variable.auto_count = variable.auto_min = None
    return built


def number(
    title: str, description: str, unit: str, query: str, *, red_from: float | None = None
) -> stat.Panel:
    """The value now: blue if it only informs, else green or red."""
    limits = thresholds("blue", {}) if red_from is None else thresholds("green", {red_from: "red"})
    return (
        _describe(stat.Panel(), title, description, unit, [prometheus.Dataquery().expr(query).instant()])
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(limits)
        .span(3)
        .height(4)
    )


def graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], *, log: bool = False
) -> timeseries.Panel:
    """Lines through time. `queries` is keyed by legend."""
    targets = [
        prometheus.Dataquery().expr(query).legend_format(name).range() for name, query in queries.items()
    ]
    legend = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING)
    panel = (
        _describe(timeseries.Panel(), title, description, unit, targets)
        .legend(legend.placement(style.LegendPlacement.BOTTOM))
        .tooltip(tooltip)
        .span(8)
        .height(7)
    )
    logarithmic = common.ScaleDistributionConfig().type(style.ScaleDistribution.LOG).log(2)
    return panel.scale_distribution(logarithmic) if log else panel


def grid(title: str, description: str, unit: str, queries: Sequence[str]) -> table.Panel:
    """The values now, with a row for each series."""
    targets = [
        prometheus.Dataquery().expr(query).instant().format(PromQueryFormat.TABLE) for query in queries
    ]
    panel = _describe(table.Panel(), title, description, unit, targets).height(9)
    panel.show_header(True).cell_options(style.TableAutoCellOptions())
    cast(TableOptions, panel.build().options).footer = None  # a default that the schema no longer has
    return panel


def firing_alerts(selector: str, *, most: int = 20) -> table.Panel:
    """The chosen jobs' and the operator's. When none fires it says so, as an empty table leaves doubt."""
    kinds = (selector, 'alertname="GossipJobOperatorDown"')
    alerts = " or ".join(f'ALERTS{{{kind}, alertstate="firing"}}' for kind in kinds)
    firing = f"group by (alertname, namespace, gossipjob, worker) ({alerts})"
    query = f'topk({most}, {firing}) or on () label_replace(vector(0), "alertname", "none", "", "")'
    return grid(
        "Firing alerts", f"Up to {most} of them. Each has a section in docs/runbooks.md.", "none", [query]
    ).with_transformation(transform("organize", excludeByName={"Time": True, "Value": True}))


def thresholds(base: str, colours: Mapping[float, str]) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(None, base), *(model.Threshold(*step) for step in colours.items())]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def transform(name: str, **options: object) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(id_val=name, options=options)


def _describe(
    panel: Panel, title: str, description: str, unit: str, targets: Sequence[prometheus.Dataquery]
) -> Panel:
    for letter, target in zip(ascii_uppercase, targets, strict=False):
        panel.with_target(target.ref_id(letter).datasource(_SOURCE))
    return panel.title(title).description(description).unit(unit).datasource(_SOURCE)
