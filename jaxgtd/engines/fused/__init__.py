"""The tuned CPU engine: one run's step, compiled into a loop that holds a run in each vector lane.

XLA runs a small step as many passes over memory. This engine makes it one pass:

1. `engines.tracing` gets the step's jaxpr from JAX.
2. `interpreter` walks it with NumPy arrays of scalar nodes, one for each element, so that slices
   and broadcasts cost nothing. The rules are in `elementwise`, `structural`, `indexing` and `keys`.
   Tables and replay pools stay in memory, as `views`. Loops of fixed length are unrolled.
3. The result is a `graph` of pure scalar operations, with common terms shared. Each node knows
   whether it depends on the stream, the setting and the time. `stages` holds a program's graphs.
4. `ordering` puts the nodes in an order that needs few registers. `phases` lifts each out of the
   loops that it does not depend on, so that all settings share one sample, and cuts long chains.
   `loops`, `emitter` and `instructions` word the result in LLVM's portable vector IR.
5. `host` compiles the IR with llvmlite, and `engine` lays out a block's arrays and makes the call.

Rounding is settled in the graph, before lanes or loops are chosen. So a run's bits do not depend
on its lane, its neighbours, the block's shape or where a span is cut.
"""
