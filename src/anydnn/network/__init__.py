"""Binding, running and profiling programs; the weight store; the cache of programs."""
