"""Torch kernels that the CPU back ends share."""

from ._attention import Group, Span, bits, group_spans, merge_attention
from ._counting import StepCounter, StepCounts
from ._experts import sort_by_expert
from ._graph import Graph, capture, capturing, kernel, kernel_with_result, on_host, tensors_in
from ._launches import Launch, LaunchKind, LaunchWatcher
from ._layers import argmax, rms_norm, rotate_
from ._linear import PackedLinear
from ._metadata import MetadataCheck
from ._paged import paged_attention, store_in_pages
from ._triton import prepare_interpreter, without_assertions
