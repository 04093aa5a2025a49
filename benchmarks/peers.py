"""The same training step by hand-written collectives, DDP, fully_shard and DTensor. Each factory returns `step()`."""

import llama
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication, register_sharding
from torch.nn.parallel import DistributedDataParallel

RATE = 0.1


def leaves(params):
    found = []
    llama.map_params(found.append, params)
    return found


def with_optimizer(params, forward):
    optimizer = torch.optim.SGD([p.requires_grad_() for p in params], RATE, foreach=False)

    def step():
        loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


class AllReduce(torch.autograd.Function):
    """Megatron's two operators: the sum is taken in the forward pass or in the backward one."""

    @staticmethod
    def forward(ctx, x, in_forward):
        ctx.in_forward = in_forward
        return summed(x) if in_forward else x

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.in_forward else summed(grad), None


def summed(x):
    total = x.clone()
    dist.all_reduce(total)
    return total


def megatron_block(layer, x, head_dim):
    entered = AllReduce.apply(llama.normalize(x, layer["attention_gain"]), False)
    x = x + AllReduce.apply(llama.attention(layer, entered, head_dim), True)
    entered = AllReduce.apply(llama.normalize(x, layer["mlp_gain"]), False)
    return x + AllReduce.apply(llama.mlp(layer, entered), True)


def as_dtensors(params, specs, mesh):
    def place(tensor, spec):
        dims = [dim for dim, entry in enumerate(spec) if entry]
        return distribute_tensor(tensor, mesh, [Shard(dims[0]) if dims else Replicate()])

    return llama.map_params(place, params, specs)


def by_hand(config, specs, batch, mesh):
    params = llama.map_params(lambda p: p.to_local().clone(), as_dtensors(llama.init(config), specs, mesh))
    return with_optimizer(leaves(params), lambda: llama.loss(params, *batch, config, megatron_block))


def teach_dtensor_cpu_attention():
    aten = torch.ops.aten

    def by_heads(results, tensors, others):
        return [([where] * results, [where] * tensors + [None] * others) for where in (Replicate(), Shard(1))]

    @register_sharding(aten._scaled_dot_product_flash_attention_for_cpu.default)
    def forward(*args, **kwargs):
        return by_heads(2, 3, len(args) - 3)

    @register_sharding(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
    def backward(*args, **kwargs):
        return by_heads(3, 6, len(args) - 6)


def dtensor(config, specs, batch, mesh):
    params = as_dtensors(llama.init(config), specs, mesh)
    batch = [distribute_tensor(part, mesh, [Replicate()]) for part in batch]
    step = with_optimizer(leaves(params), lambda: llama.loss(params, *batch, config))
    return implicit_replication()(step)


class Layer(nn.ParameterDict):
    def __call__(self, *args):
        return nn.Module.__call__(self, *args)

    def forward(self, x, head_dim):
        return llama.block(self, x, head_dim)


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        params, self.config = llama.init(config), config
        self.layers = nn.ModuleList(map(Layer, params.pop("layers")))
        self.rest = nn.ParameterDict(params)

    def forward(self, tokens, targets):
        x = F.embedding(tokens, self.rest["embedding"])
        for layer in self.layers:
            x = layer(x, self.config.head_dim)
        return llama.head_loss(self.rest, x, targets)


def own_rows(batch):
    return [part.chunk(dist.get_world_size())[dist.get_rank()] for part in batch]


def ddp(config, batch):
    model, rows = DistributedDataParallel(Model(config)), own_rows(batch)
    return with_optimizer(list(model.parameters()), lambda: model(*rows))


def fsdp(config, batch, mesh):
    model, rows = Model(config), own_rows(batch)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return with_optimizer(list(model.parameters()), lambda: model(*rows))


def one_device(config, batch):
    params = llama.init(config)
    return with_optimizer(leaves(params), lambda: llama.loss(params, *batch, config))
