"""What the planner knows of a machine. Figures are for one device, in seconds, bytes and FLOPs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import attrs
import torch

from shardfn.errors import ShardingError, suggest

Link = tuple[float, float]
"""The bytes a second that a device can send, and the seconds that a round of messages takes however small they are."""

_RATES = ("float32_flops", "float16_flops", "float64_flops", "float8_flops")
_LINK_SHARES = ("link_share", "pair_share")


def is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def _is_at_least_zero(value: object) -> bool:
    return is_positive(value) or (isinstance(value, Real) and value == 0)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and is_positive(value)


def checked_link(given: object, default: Link | None, where: str) -> Link:
    """A link from a pair or a mapping. The `default` supplies what they leave out."""
    link: dict[str, Any] = dict(zip(("bandwidth", "latency"), default or (None, None)))
    if isinstance(given, Mapping):
        link |= given
    else:
        link |= zip((*link, "extra"), given if isinstance(given, tuple | list) else (given,))
    if len(link) != 2 or not is_positive(link["bandwidth"]) or not _is_at_least_zero(link["latency"]):
        raise ShardingError(f"{where} is {given!r}. Write (bandwidth in bytes a second, latency in seconds).")
    return float(link["bandwidth"]), float(link["latency"])


def _link(given: object) -> Link:
    return checked_link(given, None, "Hardware: a link")


@attrs.frozen(kw_only=True, repr=False, cache_hash=True)
class Hardware:
    """A device and its network. `Hardware.preset("H100").replace(devices_per_node=4)` adapts a preset.

    A preset's rates and bandwidths are the data sheet's, and its shares say how much of them real kernels reach.
    """

    float32_flops: float
    float16_flops: float
    """Also of bfloat16, if it `has_bfloat16`."""
    float64_flops: float
    float8_flops: float
    memory: float | None
    """`None` sets no limit."""
    memory_bandwidth: float
    devices_per_node: int | None
    """Consecutive ranks fill a node. `None` puts all on one."""
    within_node: Link = attrs.field(converter=_link)
    between_nodes: Link = attrs.field(converter=_link)
    launch: float
    """What an op takes however small it is."""
    overlap: float
    """The share of a collective's time that is saved by running it beside other work."""
    bucket_bytes: int
    """Collectives smaller than this are sent together."""
    accelerator: bool = False
    """Whether a host queues its kernels ahead."""
    matmul_share: float = 1.0
    """The share of the FLOP rates that the largest matmuls keep up, once the power limit has lowered the clock."""
    matmul_ramp: float = 0.0
    """How slowly they get there: a matmul of `t` seconds takes `matmul_ramp * sqrt(launch * t)` longer."""
    load_overlap: float = 0.0
    """The share of the shorter of a matmul's FLOPs and its bytes that is hidden behind the longer."""
    attention_share: float = 1.0
    """The share of the FLOP rates that fused attention reaches, with its softmax counted as FLOPs."""
    spread: float = 0.0
    """The standard deviation of the FLOP rates from one device to another, as a share. All wait for the slowest."""
    memory_share: float = 1.0
    """The share of the memory's bandwidth that a kernel reaches."""
    link_share: float = 1.0
    """The share of a link's bandwidth that the largest messages reach."""
    pair_share: float = 1.0
    """The share of that which two devices reach within a node, with fewer channels than a group of eight has."""
    link_ramp: float = 0.0
    """How slowly they get there: a message of `t` seconds takes `link_ramp * sqrt(latency * t)` longer."""
    drift: float = 0.0
    """The share of their matmuls' time that devices wait when they meet: for each other, and for sleeping threads."""
    has_bfloat16: bool = True
    """Whether its 16-bit units take bfloat16. If not, that is computed as float32, and at most as fast."""

    def __attrs_post_init__(self) -> None:
        def require(name: str, holds: bool, what: str) -> None:
            if not holds:
                raise ShardingError(f"Hardware: {name} must be {what}; got {getattr(self, name)!r}.")

        for name in (*_RATES, "memory_bandwidth", "matmul_share", "attention_share", "memory_share", *_LINK_SHARES):
            require(name, is_positive(getattr(self, name)), "a positive number")
        require("memory", self.memory is None or is_positive(self.memory), "a positive number of bytes, or None")
        per_node = self.devices_per_node
        require("devices_per_node", per_node is None or _is_count(per_node), "a positive integer, or None")
        require("launch", _is_at_least_zero(self.launch), "a number of seconds")
        for name in ("overlap", "load_overlap"):
            require(name, _is_at_least_zero(share := getattr(self, name)) and share <= 1, "a share from 0 to 1")
        require("bucket_bytes", _is_count(self.bucket_bytes), "a positive integer")
        for name in ("accelerator", "has_bfloat16"):
            require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("matmul_ramp", "spread", "link_ramp", "drift"):
            require(name, _is_at_least_zero(getattr(self, name)), "a number, 0 or more")

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, figures: dict[str, Any]) -> None:
        Hardware.__init__(self, **from_stored(figures).__getstate__())

    @staticmethod
    def preset(name: str) -> Hardware:
        if not isinstance(name, str) or name not in PRESETS:
            nearest = suggest(preset_for(name) or name.upper(), PRESETS) if isinstance(name, str) else ""
            raise ShardingError(f"hardware must be a Hardware or one of {list(PRESETS)}; got {name!r}.{nearest}")
        return PRESETS[name]

    def replace(self, **figures: Any) -> Hardware:
        names = attrs.fields_dict(Hardware)
        for name in figures:
            if name not in names:
                raise ShardingError(f"Hardware has no figure {name!r}; it has {list(names)}.{suggest(name, names)}")
        return attrs.evolve(self, **figures)

    def flop_rate(self, dtype: torch.dtype) -> float:
        """The peak rate. `matmul_share` of it is reached."""
        if dtype == torch.bfloat16 and not self.has_bfloat16:
            return self.float32_flops
        rates = {1: self.float8_flops, 2: self.float16_flops, 4: self.float32_flops}
        return rates.get(dtype.itemsize, self.float64_flops)

    def group_share(self, devices: int) -> float:
        """The share of the link within a node that so many devices reach: from `pair_share` for 2, to all for 8."""
        return 1 - (1 - self.pair_share) * max(8 / max(devices, 2) - 1, 0) / 3

    def __repr__(self) -> str:
        """Python that makes an equal value."""

        def shown(value: object) -> str:
            if isinstance(value, tuple):
                return f"({', '.join(map(shown, value))})"
            return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)

        return f"Hardware({', '.join(f'{name}={shown(value)}' for name, value in attrs.asdict(self).items())})"


Hardware.__module__ = "shardfn.mesh"  # the name under which pickles hold it

# Rates are the data sheets', for dense matmuls, and float32 is without TF32. Links are one way: half of what data
# sheets advertise. docs/clusters.md gives each figure's source, and says which ones are estimates.
_PCIE_3, _PCIE_4, _PCIE_5 = ((bandwidth, 3.4e-6) for bandwidth in (16e9, 32e9, 64e9))
_NETWORK_200, _NETWORK_400 = (25e9, 5e-6), (50e9, 5e-6)


def _card(teraflops: tuple[float, float, float, float], gigabytes: float, bandwidth: float, **figures: Any) -> Hardware:
    """An accelerator in a node of eight. The rates are those of float32, float16, float64 and float8."""
    common: dict[str, Any] = {
        "devices_per_node": 8,
        "between_nodes": _NETWORK_200,
        "launch": 5e-6,
        "overlap": 0.5,
        "bucket_bytes": 32 << 20,
        "accelerator": True,
        "matmul_share": 0.7,
        "load_overlap": 1.0,
        "attention_share": 0.69,
        "spread": 0.0175,
        "memory_share": 0.8,
        "link_share": 0.8,
        "link_ramp": 2.0,
    }
    rates: dict[str, Any] = {name: float(f"{rate}e12") for name, rate in zip(_RATES, teraflops)}
    return Hardware(**rates, memory=gigabytes * 1e9, memory_bandwidth=bandwidth, **common | figures)


def _nvlink(bandwidth: float) -> dict[str, Any]:
    return {"within_node": (bandwidth, 2.7e-6), "pair_share": 0.75}


def _pcie(link: Link) -> dict[str, Any]:
    return {"within_node": link, "link_share": 0.6, "pair_share": 1.0, "link_ramp": 1.0}


_AMPERE: dict[str, Any] = {"matmul_share": 0.81, "matmul_ramp": 0.5, "load_overlap": 0.7, "attention_share": 0.78}
_HOPPER: dict[str, Any] = {"between_nodes": _NETWORK_400, "link_ramp": 1.0}
_A100 = _card((19.5, 312, 19.5, 624), 80, 2039e9, **_nvlink(300e9), **_AMPERE)
_A100_PCIE = _A100.replace(memory_bandwidth=1935e9, matmul_share=0.67, attention_share=0.65, **_pcie(_PCIE_4))
_H100 = _card((67, 989, 67, 1979), 80, 3350e9, **_nvlink(450e9), **_HOPPER, matmul_share=0.7, attention_share=0.41)

PRESETS = {
    "cpu": Hardware(
        float32_flops=5e10,
        float16_flops=1.6e10,
        float64_flops=2.5e10,
        float8_flops=1.6e10,
        memory=None,
        memory_bandwidth=1e10,
        devices_per_node=None,
        within_node=(7e8, 4.4e-5),
        between_nodes=(3e8, 4.4e-5),
        launch=5e-6,
        overlap=0.0,
        bucket_bytes=2 << 20,
        drift=0.2,
    ),
    "V100": _card((15.7, 125, 7.8, 125), 32, 900e9, **_nvlink(150e9), between_nodes=(6.25e9, 5e-6), has_bfloat16=False),
    "T4": _card((8.1, 65, 0.25, 130), 16, 300e9, **_pcie(_PCIE_3), has_bfloat16=False),
    "A10": _card((31.2, 125, 1, 250), 24, 600e9, **_pcie(_PCIE_4)),
    "A100": _A100,
    "A100-40GB": _A100.replace(memory=40e9, memory_bandwidth=1555e9),
    "A100-PCIe": _A100_PCIE,
    "A100-PCIe-40GB": _A100_PCIE.replace(memory=40e9, memory_bandwidth=1555e9),
    "A800": _A100.replace(**_nvlink(200e9)),
    "L4": _card((30.3, 121, 0.5, 242), 24, 300e9, **_pcie(_PCIE_4)),
    "L40S": _card((91.6, 362, 1.4, 733), 48, 864e9, **_pcie(_PCIE_4), matmul_share=0.49, attention_share=0.48),
    "RTX 4090": _card((82.6, 165, 1.3, 330), 24, 1008e9, **_pcie(_PCIE_4), matmul_share=0.98, attention_share=0.97),
    "H100": _H100,
    "H100-PCIe": _card((51, 756, 51, 1513), 80, 2000e9, **_HOPPER | _pcie(_PCIE_5), attention_share=0.41),
    "H200": _H100.replace(memory=141e9, memory_bandwidth=4800e9, matmul_share=0.67),
    "H800": _H100.replace(float64_flops=1e12, **_nvlink(200e9)),
    "H20": _card((44, 148, 1, 296), 96, 4000e9, **_nvlink(450e9), **_HOPPER, matmul_share=0.96, attention_share=0.7),
    "B200": _card((80, 2250, 37, 4500), 180, 8000e9, **_nvlink(900e9), matmul_share=0.61, attention_share=0.2).replace(
        between_nodes=_NETWORK_400
    ),
    "910B": _card((87, 320, 87, 640), 64, 1600e9, **_nvlink(196e9)),
}

_IMMATERIAL = re.compile(r"NVIDIA|TESLA|GEFORCE|SXM\d?|HBM\w*|(?!40GB)\d+GB")


def _model(name: str) -> frozenset[str]:
    """The words of a card's name that bear on its speed. An A100 of 40 GB has slower memory than one of 80."""
    words = re.split(r"[\s_-]+", re.sub(r"^Ascend(910B)\w*", r"\1", name).upper())
    return frozenset(word for word in words if not _IMMATERIAL.fullmatch(word))


def preset_for(device_name: str) -> str | None:
    """The preset that describes a card. Any word that no preset has, such as NVL, MIG or Laptop, makes it another."""
    return next((name for name in PRESETS if _model(name) == _model(device_name)), None)


def from_stored(figures: Mapping[str, Any]) -> Hardware:
    """The `Hardware` of a pickle. One that was made from a preset takes the figures that it lacks from that preset."""

    def differences(preset: Hardware) -> int:
        return sum(getattr(preset, name) != figure for name, figure in figures.items())

    alike = (p for p in PRESETS.values() if all(getattr(p, name) == figures[name] for name in _RATES))
    nearest = min(alike, key=differences, default=None)
    return nearest.replace(**figures) if nearest else Hardware(**figures)
