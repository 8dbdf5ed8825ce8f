"""Cuts a model in two at a layer, so that what follows it can be run alone."""

from torch import fx, nn

from .layers import Layer


def last_linear(model: nn.Module) -> str:
    """The name of the layer that, in nearly every classifier, gives the logits."""
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if not names:
        raise ValueError("The model has no linear layer to take as its head. Name a layer.")
    return names[-1]


def head_after(model: nn.Module, layer: Layer) -> nn.Module:
    """The rest of ``model``, sharing its weights, as a function of the layer's output."""

    class Tracer(fx.Tracer):
        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return not any(each is layer.module for each in module.modules()) or module is layer.module

    try:
        graph = Tracer().trace(model)
    except Exception as error:  # tracing runs the model's own code on stand-ins
        raise ValueError(
            f"The model cannot be cut at {layer.name!r}, since torch.fx cannot trace it: {error}"
        ) from error
    calls = [n for n in graph.nodes if n.op == "call_module" and model.get_submodule(n.target) is layer.module]
    if len(calls) <= (layer.call or 0) or (len(calls) > 1 and layer.call is None):
        raise ValueError(f"Layer {layer.name!r} runs {len(calls)} times in a pass. Choose one that runs once.")
    rest = fx.Graph()
    copies = {calls[layer.call or 0]: rest.placeholder("features")}

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            if node.op == "placeholder":
                raise ValueError(
                    f"The input reaches the logits around {layer.name!r}. Choose a layer that all of it passes."
                )
            copies[node] = rest.node_copy(node, copied)
        return copies[node]

    copied(graph.output_node())
    return fx.GraphModule(model, rest)
