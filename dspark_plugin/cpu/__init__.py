"""Torch kernels that the CPU back ends share. Private."""

from dspark_plugin.cpu._attention import Group, Span, bits, group_spans
from dspark_plugin.cpu._deferred import DeferredWrites
from dspark_plugin.cpu._graph import Graph, capture, capturing, kernel, kernel_with_result
from dspark_plugin.cpu._layers import argmax, rms_norm, rotate_
from dspark_plugin.cpu._linear import PackedLinear
from dspark_plugin.cpu._paged import paged_attention, store_in_pages
from dspark_plugin.cpu._triton import prepare_interpreter
