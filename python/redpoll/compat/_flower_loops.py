"""Flower's loops of rounds, in both styles, written so that they can begin at any round."""

import time
from logging import INFO
from typing import Any, Protocol

from flwr.app import ArrayRecord, ConfigRecord
from flwr.common import GetParametersIns, log
from flwr.serverapp.strategy import Result


class LoopHost(Protocol):
    """What a loop tells the run."""

    def enter_loop(self, state: dict[str, Any]) -> None:
        """`state` is all that the loop keeps, and its last `round`. A resume overwrites it."""

    def begin_round(self, number: int) -> None: ...

    def end_round(self, state: dict[str, Any]) -> None: ...

    def first_model(self, own: ArrayRecord | None) -> ArrayRecord | None: ...

    def report(self, phase: str, metrics: Any, arrays: ArrayRecord | None = None) -> None: ...


def start(
    host: LoopHost,
    strategy: Any,
    grid: Any,
    initial_arrays: ArrayRecord,
    num_rounds: int = 3,
    timeout: float = 3600,
    train_config: ConfigRecord | None = None,
    evaluate_config: ConfigRecord | None = None,
    evaluate_fn: Any = None,
) -> Result:
    """Stands in for `Strategy.start`. The host watches the strategy's methods for results."""
    strategy.summary()
    train_config = ConfigRecord() if train_config is None else train_config
    evaluate_config = ConfigRecord() if evaluate_config is None else evaluate_config
    result = Result()
    state: dict[str, Any] = {
        "round": 0,
        "arrays": initial_arrays,
        "result": result,
        "strategy": strategy,
        "train_config": train_config,
        "evaluate_config": evaluate_config,
        "evaluate_fn": evaluate_fn,
    }

    def test(number: int) -> None:
        if evaluate_fn and (metrics := evaluate_fn(number, state["arrays"])) is not None:
            result.evaluate_metrics_serverapp[number] = metrics

    host.enter_loop(state)
    if state["round"] == 0:
        test(0)
    for number in range(state["round"] + 1, num_rounds + 1):
        host.begin_round(number)
        sent = strategy.configure_train(number, state["arrays"], train_config, grid)
        arrays, metrics = strategy.aggregate_train(
            number, grid.send_and_receive(sent, timeout=timeout)
        )
        if arrays is not None:
            state["arrays"] = result.arrays = arrays
        if metrics is not None:
            result.train_metrics_clientapp[number] = metrics
        sent = strategy.configure_evaluate(number, state["arrays"], evaluate_config, grid)
        metrics = strategy.aggregate_evaluate(number, grid.send_and_receive(sent, timeout=timeout))
        if metrics is not None:
            result.evaluate_metrics_clientapp[number] = metrics
        test(number)
        state["round"] = number
        host.end_round(state)
    log(INFO, "Final results:\n%s", result)
    return result


def run_workflow(host: LoopHost, workflow: Any, grid: Any, context: Any, rounds: int) -> None:
    """Stands in for a `DefaultWorkflow`, and for the older `Server`, which takes the same steps."""
    from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
    from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
    from flwr.server.workflow.default_workflows import (
        default_centralized_evaluation_workflow as test,
    )

    def set_round(number: int) -> None:
        # The start time only goes into a line of Flower's log.
        entries = {Key.CURRENT_ROUND: number, Key.START_TIME: began}
        context.state[MAIN_CONFIGS_RECORD] = ConfigRecord(entries)

    manager, history, began = context.client_manager, context.history, time.perf_counter()
    _register(grid, manager)
    own = context.strategy.initialize_parameters(client_manager=manager)
    arrays = host.first_model(own and parameters_to_arrayrecord(own, True))
    if arrays is None:
        reply = manager.sample(1)[0].get_parameters(GetParametersIns({}), None, 0)
        arrays = parameters_to_arrayrecord(reply.parameters, True)
        host.report("train", None, arrays)
    context.state[MAIN_PARAMS_RECORD] = arrays
    state = {"round": 0, "strategy": context.strategy, "context": context, "workflow": workflow}
    host.enter_loop(state)
    if state["round"] == 0:
        set_round(0)
        test(grid, context)
    for number in range(state["round"] + 1, rounds + 1):
        host.begin_round(number)
        _register(grid, manager)
        set_round(number)
        workflow.fit_workflow(grid, context)
        arrays = context.state[MAIN_PARAMS_RECORD]
        host.report("train", _of_round(number, history.metrics_distributed_fit), arrays)
        test(grid, context)
        tested = {**history.metrics_centralized, "loss": history.losses_centralized}
        host.report("test", _of_round(number, tested))
        workflow.evaluate_workflow(grid, context)
        evaluated = {**history.metrics_distributed, "loss": history.losses_distributed}
        host.report("evaluate", _of_round(number, evaluated))
        state["round"] = number
        host.end_round(state)
    log(INFO, "Final results:\n%s", history)


def _register(grid: Any, manager: Any) -> None:
    """Gives `manager` the round's nodes in the roster's order, from which its samples follow."""
    from flwr.server.compat.grid_client_proxy import GridClientProxy

    nodes = {str(node): node for node in grid.get_node_ids()}
    known = dict(manager.all())
    if list(known) != list(nodes):
        for proxy in known.values():
            manager.unregister(proxy)
        for key, node in nodes.items():
            manager.register(known.get(key) or GridClientProxy(node, grid, 1))


def _of_round(number: int, series: dict[str, list[tuple[int, Any]]]) -> dict[str, Any]:
    return {name: it[-1][1] for name, it in series.items() if it and it[-1][0] == number}
