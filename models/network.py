"""Everything between the tables and the outputs: the fields, the towers and the linear term."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from crossfuse.models.attention import TargetAttention
from crossfuse.models.inputs import Inputs
from crossfuse.models.options import ModelOptions, RowShape, SharedTowersOptions, weights_key
from crossfuse.models.ramps import Ramps

# A text's signal is spread over hundreds of linear weights. At the tables' rate the towers would
# learn the texts by heart before those had grown.
TEXT_GAIN = 10.0
# Its exponential is finite in float32.
LARGEST_LOG = 80.0


class Network(nn.Module):
    """For each label, a model's towers plus the linear term. It gives [B, labels].

    An output is a logit or, for a numeric label, the prediction on the scale of its loss.
    """

    prior: Tensor
    scale: Tensor
    threshold: Tensor
    powers: Tensor
    gains: Tensor
    ramp_of_bag: Tensor
    # Whether the towers multiply matrices in bfloat16 while they train. The weights never round.
    trains_in_bfloat16 = False

    def __init__(self, shape: RowShape, options: ModelOptions) -> None:
        super().__init__()
        self.shape = shape
        self.shares_towers = isinstance(options, SharedTowersOptions)
        count = 1 if self.shares_towers else shape.labels
        self.towers = nn.ModuleList(options.build(shape) for _ in range(count))
        self.linear_columns = shape.labels if options.has_linear else 0
        self.linear_gain = getattr(options, "linear_gain", 1)
        self.number_weights = nn.Parameter(torch.zeros(2 * shape.numbers, self.linear_columns))
        # The training rows' log odds: at a 0.1% click rate a bias would take thousands of steps.
        # For a numeric label, the best constant and the unit of its errors.
        self.register_buffer("prior", torch.zeros(shape.labels))
        self.register_buffer("scale", torch.ones(shape.labels))
        # The logit from which a row counts as positive.
        self.register_buffer("threshold", torch.zeros(shape.labels))
        # A list is averaged. A text's mean would fade with its length, so it takes the root.
        powers = [0.5 if bag in shape.texts else 1.0 for bag in range(shape.bags)]
        self.register_buffer("powers", torch.tensor(powers), persistent=False)
        gains = [TEXT_GAIN if bag in shape.texts else 1.0 for bag in range(shape.bags)]
        self.register_buffer("gains", torch.tensor(gains), persistent=False)

        # These belong to single fields, and are named after them for a warm start.
        width = max(shape.widths, default=0) + self.linear_columns
        self.ramps = Ramps([shape.named[bag].name for bag in shape.ramps], width)
        places = {bag: place for place, bag in enumerate(shape.ramps)}
        ramp_of_bag = [places.get(bag, len(places)) for bag in range(shape.bags)]
        self.register_buffer("ramp_of_bag", torch.tensor(ramp_of_bag), persistent=False)
        self.attention = nn.ModuleDict()
        for field, _, length, has_transformer in shape.histories:
            attention = TargetAttention(shape.widths[field], length, has_transformer)
            self.attention[weights_key(shape.named[field].name)] = attention

    def trainable(self) -> dict[str, nn.Parameter]:
        """The parameters by name, in the order that an optimizer's stored state follows."""
        return {name: values for name, values in self.named_parameters() if values.numel()}

    def forward(self, inputs: Inputs) -> Tensor:
        arguments, linear = self.divided(inputs)
        is_rounded = self.training and self.trains_in_bfloat16
        with torch.autocast(linear.device.type, torch.bfloat16, enabled=is_rounded):
            outputs = [towers(*arguments).to(linear.dtype) for towers in self.towers]
        if not self.shares_towers:
            outputs = [torch.stack([*map(_checked, self.towers, outputs)], 1)]
        return self._with_conditions(self.prior + self.scale * (outputs[0] + linear))

    def predict(self, inputs: Inputs) -> Tensor:
        """The logits, and each numeric label's prediction in its own units."""
        outputs = self(inputs)
        if not set(self.shape.losses) & {"tweedie", "log"}:
            return outputs
        columns = [*outputs.unbind(1)]
        for place, loss in enumerate(self.shape.losses):
            if loss in ("tweedie", "log"):
                amounts = columns[place].clamp(max=LARGEST_LOG).exp()
                columns[place] = amounts if loss == "tweedie" else (amounts - 1).clamp(min=0)
        return torch.stack(columns, 1)

    def divided(self, inputs: Inputs) -> tuple[tuple[Tensor, ...], Tensor]:
        """Splits the inputs into the towers' arguments, and the linear term's output."""
        shape, (sums, lengths, numbers, tokens) = self.shape, inputs
        if shape.ramps:
            numbers, positions = numbers[:, : shape.numbers], numbers[:, shape.numbers :]
            vectors = F.pad(self.ramps(positions), (0, 0, 0, 1))
            sums = sums + vectors.index_select(1, self.ramp_of_bag)
        embedding_columns = sums.shape[2] - self.linear_columns
        embeddings, weights = sums.split([embedding_columns, self.linear_columns], 2)
        divisors = lengths[:, : shape.bags, None]
        if shape.texts:
            divisors, weights = divisors ** self.powers[:, None], weights * self.gains[:, None]
        if shape.crosses:
            embeddings = embeddings[:, : shape.lookups]
        embeddings = embeddings / divisors[:, : shape.lookups]
        histories, counts = len(shape.histories), lengths[:, shape.bags :]
        if histories:
            embeddings = self._with_histories(embeddings, tokens, counts)
        arguments: tuple[Tensor, ...] = embeddings, numbers
        if shape.sequences > histories:
            arguments += tokens[:, histories:], counts[:, histories:]
        if not self.linear_columns:
            return arguments, sums.new_zeros(sums.shape[0], shape.labels)
        looked_up = (weights / divisors).sum(1) * self.linear_gain
        return arguments, looked_up + numbers.flatten(1) @ self.number_weights

    def _with_histories(self, embeddings: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
        """Adds to each history's field what its candidate attends to."""
        fields, width = [*embeddings.unbind(1)], tokens.shape[3]
        for place, attention in enumerate(self.attention.values()):
            field, target, *_ = self.shape.histories[place]
            found = attention(tokens[:, place], counts[:, place], fields[target][:, :width])
            fields[field] = fields[field] + F.pad(found, (0, embeddings.shape[2] - width))
        return torch.stack(fields, 1)

    def _with_conditions(self, outputs: Tensor) -> Tensor:
        """Multiplies a label's probability by that of the label that it follows, as ESMM does."""
        if not self.shape.conditions:
            return outputs
        logits = [*outputs.unbind(1)]
        for label, given in self.shape.conditions:
            a, b = -logits[label], -logits[given]
            # The logit of sigmoid(−a) · sigmoid(−b).
            logits[label] = -torch.stack([a, b, a + b]).logsumexp(0)
        return torch.stack(logits, 1)


def _checked(towers: nn.Module, output: Tensor) -> Tensor:
    if output.dim() != 1:
        error = ValueError(f"{type(towers).__name__} must return [B], not {list(output.shape)}")
        for code in (towers.forward.__code__, getattr(towers, "parts", towers.forward).__code__):
            error.add_note(f'File "{code.co_filename}", line {code.co_firstlineno}')
        raise error
    return output
