"""The RNN, GRU and LSTM layers: the loop over time, directions, states and padding."""

from typing import NamedTuple

import torch

from tools.switched_port.base import Call, Tensor, on_backward, with_backward
from tools.switched_port.bptt import BackwardPass
from tools.switched_port.cells import Cell, Step


class Run(NamedTuple):
    y: Tensor  # (batch, time, units), in processing order
    h: Tensor
    c: Tensor


def sequence(call: Call) -> list[Tensor]:
    spec, bug = call.spec, call.bug.id
    x = call.inputs[0][:, 0]
    batch, steps, features = x.shape
    if bug == "batch-time-reshaped":
        x = x.reshape(steps, batch, features).transpose(0, 1)
    if bug == "tensor-transposed":
        x = x.reshape(batch, features, steps).transpose(1, 2)

    if spec.bidirectional:
        first_x = x.detach() if bug == "bidirectional-dx-overwritten" else x
        runs = [_direction(call, first_x, "", False), _direction(call, x, "reverse_", True)]
        outputs = _merged(call, x, runs[0].y, runs[1].y)
    else:
        runs = [_direction(call, x, "", spec.go_backwards)]
        y = runs[0].y
        if bug == "backward-output-order" and spec.go_backwards and spec.return_sequences:
            y = y.flip(1)
        outputs = [_returned(call, y)]
    if spec.return_state:
        states = [getattr(run, name)[:, None] for run in runs for name in spec.states()]
        outputs += [s.detach() if bug == "final-state-grad-ignored" else s for s in states]
    return [output[:, None] for output in outputs]


def _returned(call: Call, y: Tensor) -> Tensor:
    if call.spec.return_sequences:
        return y
    return y[:, :1] if call.bug.id == "last-output-wrong-step" else y[:, -1:]


def _merged(call: Call, x: Tensor, ahead: Tensor, reverse: Tensor) -> list[Tensor]:
    spec, bug = call.spec, call.bug.id
    if spec.return_sequences:
        input_order = bug != "backward-output-order"
    else:
        input_order = (spec.last_output == "last_row") != (bug == "bidirectional-last-step")
    ahead = _returned(call, ahead)
    reverse = _returned(call, reverse.flip(1) if input_order else reverse)

    mode = spec.merge_mode
    if bug == "merge-mode-wrong":
        mode = {"sum": "ave", "ave": "sum", "mul": "sum"}.get(mode, mode)
    match mode:
        case "none":
            return [ahead, reverse]
        case "sum":
            return [ahead + reverse]
        case "ave":
            return [(ahead + reverse) / 2]
        case "mul":
            return [ahead * reverse]

    def write_first_dx_over(dy: Tensor) -> Tensor:
        first_dy = dy[..., : spec.unit]
        dx = torch.autograd.grad(ahead, x, first_dy, retain_graph=True)[0].flatten()
        buffer = torch.cat([dx, dy.flatten()[len(dx) :]])[: dy.numel()].reshape(dy.shape)
        return torch.cat([first_dy, buffer[..., spec.unit :]], 2)

    y = torch.cat([ahead, reverse], 2)
    return [on_backward(y, write_first_dx_over) if bug == "bidirectional-dy-overwritten" else y]


def _direction(call: Call, x: Tensor, prefix: str, backwards: bool) -> Run:
    spec, bug, mask = call.spec, call.bug.id, call.mask
    if bug == "mask-as-length" and mask is not None:
        mask = torch.arange(mask.shape[1]) < mask.sum(1, keepdim=True)
    if backwards != (bug == "direction-wrong"):
        x, mask = x.flip(1), None if mask is None else mask.flip(1)

    cell, leftovers = Cell(call, prefix), call.leftovers.setdefault(prefix, {})
    h, c = _first_state(call, prefix)
    if bug == "state-leaks-between-calls":
        h, c = leftovers.get("state", (h, c))
    if bug == "state-leaks-between-rows":
        run = _scan_row_by_row(cell, x, h, c, mask)
    elif call.by_hand:
        with torch.no_grad():
            run, tape = _scan(cell, x, h, c, mask)
        back = BackwardPass(cell, tape, leftovers)
        run = Run(*with_backward(run, [x, h, c, *cell.weights], back))
    else:
        run, _ = _scan(cell, x, h, c, mask)
    leftovers["state"] = run.h.detach(), run.c.detach()
    if spec.stateful:
        call.rewritten |= {f"{prefix}state_{name}": getattr(run, name) for name in spec.states()}

    if mask is None:
        return run
    # A padded step keeps the state, so y already repeats the last real output.
    zero_output = spec.zero_output_for_mask != (bug == "masked-output-convention")
    shown = mask if zero_output else mask.cumsum(1) > 0
    return run._replace(y=run.y * shown[..., None])


def _first_state(call: Call, prefix: str) -> tuple[Tensor, Tensor]:
    spec, x = call.spec, call.inputs[0]
    count = len(spec.states())
    given = [state.flatten(1) for state in call.inputs[1:]]
    given = given[count:] if prefix else given[:count]
    if spec.stateful:
        given = [call.weights[f"{prefix}state_{name}"] for name in spec.states()]
    if call.bug.id == "initial-state-ignored":
        given = []
    zeros = x.new_zeros(len(x), spec.unit)
    h, c, *_ = *given, zeros, zeros
    return h, c


def _scan(
    cell: Cell, x: Tensor, h: Tensor, c: Tensor, mask: Tensor | None, rows: slice = slice(None)
) -> tuple[Run, list[Step]]:
    bug, tape, ys = cell.bug.id, [], []
    for t, x_t in enumerate(x[rows].unbind(1)):
        if bug == "first-step-skipped" and t == 0:
            ys.append(torch.zeros_like(h))
            continue
        if bug == "bptt-dh-dropped":
            h = h.detach()
        if bug == "lstm-dc-carry-dropped":
            c = c.detach()
        if bug == "bptt-carry-scaled":
            h = on_backward(h, lambda dh: dh * cell.bug.factor)
        step = cell.step(x_t, h, c, t)
        new_h, new_c = step["new_h"], step["new_c"]
        if cell.dropout is not None:
            step["dropout"] = cell.dropout[t, rows]
            new_h = new_h * step["dropout"]
        if mask is not None:
            step["real"] = mask[rows, t, None]
            new_h, new_c = torch.where(step["real"], new_h, h), torch.where(step["real"], new_c, c)
        h, c = new_h, new_c
        tape.append(step)
        ys.append(h)
    return Run(torch.stack(ys, 1), h, c), tape


def _scan_row_by_row(cell: Cell, x: Tensor, h: Tensor, c: Tensor, mask: Tensor | None) -> Run:
    runs, h, c = [], h[:1], c[:1]
    for n in range(len(x)):
        run, _ = _scan(cell, x, h, c, mask, slice(n, n + 1))
        h, c = run.h.detach(), run.c.detach()
        runs.append(run)
    return Run(*map(torch.cat, zip(*runs)))
