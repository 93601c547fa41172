"""One forward step of an RNN, GRU or LSTM."""

import torch

from tools.switched_port import cell_weights
from tools.switched_port.activations import Activation, chosen
from tools.switched_port.base import Call, Tensor

Step = dict[str, Tensor]  # a step's values by their names in docs/layers.md, each (batch, ...)


class Cell:
    """Every kind takes and returns both h and c; only the LSTM uses c."""

    def __init__(self, call: Call, prefix: str = "") -> None:
        spec, bug = call.spec, call.bug
        self.spec, self.bug = spec, bug
        self.weights = cell_weights.load(spec.cell, call.weights, prefix, bug)
        hidden, gate = chosen(spec.hidden_state_activation, bug), spec.recurrent_activation
        if bug.id == "activation-hardcoded-tanh":
            hidden = "tanh"
        if bug.id == "gate-activation-swapped":
            gate = "hard_sigmoid_keras2" if gate == "sigmoid" else "sigmoid"
        self.A = Activation(hidden, bug, spec.negative_slope)
        self.S = Activation(gate, bug, spec.negative_slope)
        self.dropout = self._dropout(call.weights.get(f"{prefix}dropout_mask"))

    def _dropout(self, mask: Tensor | None) -> Tensor | None:
        """The factor on each step's new h."""
        if mask is None or self.bug.id == "dropout-not-rescaled":
            return mask
        if self.bug.id == "stored-mask-inverted":
            mask = 1 - mask
        return mask / (1 - self.spec.dropout_rate)

    def step(self, x: Tensor, h: Tensor, c: Tensor, t: int) -> Step:
        if self.bug.id == "state-not-carried":
            h, c = torch.zeros_like(h), torch.zeros_like(c)
        driven = torch.addmm(self.weights.bi, x, self.weights.W)
        if self.bug.id == "gate-offset":
            driven = driven + self.bug.factor * (torch.arange(driven.shape[1]) < self.spec.unit)
        if self.spec.cell == "gru":
            values = self._gru(driven, h, t)
        else:
            a = driven + torch.addmm(self.weights.bh, h, self.weights.R)
            values = self._lstm(a, c) if self.spec.cell == "lstm" else {"a": a, "new_h": self.A(a)}
        return {"x": x, "h": h, "c": c, "new_c": c} | values

    def _lstm(self, a: Tensor, c: Tensor) -> Step:
        A, S, bug = self.A, self.S, self.bug.id
        ai, af, ag, ao = a.chunk(4, 1)
        if bug == "lstm-forget-bias-offset":
            af = af + 1
        i, f, o = S(ai), S(af), S(ao)
        g = S(ag) if bug == "lstm-one-activation-wrong" else A(ag)
        if bug == "lstm-gates-coupled":
            i = 1 - f
        new_c = f * c + i * g
        k = A(c if bug == "lstm-output-uses-old-cell" else new_c)
        if bug == "lstm-output-tanh-missing":
            k = new_c
        new_h = k if bug == "gate-ignored" else o * k
        return {"a": a, "i": i, "f": f, "g": g, "o": o, "k": k, "new_c": new_c, "new_h": new_h}

    def _gru(self, driven: Tensor, h: Tensor, t: int) -> Step:
        A, S, bug = self.A, self.S, self.bug.id
        _, R, _, bh = self.weights
        xz, xr, xg = driven.chunk(3, 1)
        hz, hr, q = torch.addmm(bh, h, R).chunk(3, 1)
        az, ar = xz + hz, xr + hr
        z, r = S(az), S(ar)
        if bug == "gate-ignored":
            r = torch.ones_like(r)
        reset_after = self.spec.reset_after
        if bug == "gru-reset-placement":
            reset_after = not reset_after
        if bug == "gru-first-step-skips-bias" and t == 0:
            ag = xg
        elif reset_after:
            ag = xg + r * q
        else:
            ag = xg + torch.addmm(bh.chunk(3)[2], r * h, R.chunk(3, 1)[2])
        g = A(ag)
        new_h = (1 - z) * h + z * g if bug == "gru-update-gate-flipped" else z * h + (1 - z) * g
        return {"az": az, "ar": ar, "ag": ag, "z": z, "r": r, "q": q, "g": g, "new_h": new_h}


def single_step(call: Call) -> list[Tensor]:
    """A cell as a layer of its own."""
    cell, t = Cell(call), call.spec.timestep or 0
    x, *states = (tensor.flatten(1) for tensor in call.inputs)
    step = cell.step(x, states[0], states[-1], t)
    new = [step["new_h"], step["new_c"]][: len(states)]
    if cell.dropout is not None:
        new[0] = new[0] * cell.dropout[t]
    for n, name in enumerate(("hidden_state_zoneout_mask", "cell_state_zoneout_mask")):
        if name in call.weights:
            mask = call.weights[name][t]
            if call.bug.id == "stored-mask-inverted":
                mask = 1 - mask
            new[n] = mask * new[n] + (1 - mask) * states[n]
    return [state[:, None, None] for state in new]
