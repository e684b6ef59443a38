"""The groups that are built around an anchor, such as a reduction, a product or a sort."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from anydnn.compiler.groups import Group, Member, MisalignedError, Region, coordinates, position_of
from anydnn.compiler.inline import Inliner
from anydnn.compiler.markers import Attend, Recomputed, RoundedProduct, TwoProducts, Weight
from anydnn.compiler.rewrite import ANCHORS, inlined_nodes
from anydnn.expr import scalar
from anydnn.expr.index import Coordinate
from anydnn.expr.scalar import Scalar
from anydnn.expr.size import index_of, indices_of, same, same_shape
from anydnn.graph.compute import Matmul, Reduce, Scan, Scatter, Sort, identity_of
from anydnn.graph.forest import Forest
from anydnn.graph.movement import At, Conditions, Packed
from anydnn.graph.node import Value, in_order, with_axis
from anydnn.kernels import problems
from anydnn.kernels.problems import GemmOperand, Problem, Reduction, Store, block_rows
from anydnn.tensor.dtype import HALVES, float32, int64

_MOST_BLOCK_SUMS = 3


class ReduceGroup(Group):
    """Reductions over the same rows, values for each row, and values for each element."""

    def start(self, value: Value) -> None:
        assert isinstance(value.op, Reduce)
        (self.domain,), self.reduced = value.operands, value.op.axes
        self.at = self._span(self.domain)
        self.columns = tuple(
            axis for axis in self.axes if axis.index in [self.at[a] for a in self.reduced]
        )
        self.rows = tuple(axis for axis in self.axes if axis not in self.columns)
        self.row_count = value.size
        self.stages: list[list[Reduction]] = []
        self.may_revisit_rows = True
        self.add_reduction(value)

    def fits(self, value: Value) -> bool:
        assert isinstance(value.op, Reduce)
        return (
            value.op.axes == self.reduced
            and same_shape(value.operands[0].shape, self.domain.shape)
            and scalar.in_registers(value.dtype) == self.stages[0][0].result.dtype
        )

    def add_reduction(self, value: Value) -> None:
        assert isinstance(value.op, Reduce)
        (x,), combine = value.operands, value.op.combine

        def build(inliner: Inliner) -> Scalar:
            term = inliner.element(x, self.at)
            if not self.may_revisit_rows and any(
                step.kind == "parameter" for step in scalar.operands_first([term])
            ):
                raise MisalignedError
            return term

        term, stage = self._build(build)
        name = f"result{sum(map(len, self.stages))}"
        result = scalar.parameter(name, value.dtype, [axis.index for axis in self.rows])
        if stage == len(self.stages):
            self.stages.append([])
        self.stages[stage].append(
            Reduction(result, combine, identity_of(combine, value.dtype), term)
        )
        at = tuple(0 if axis in self.reduced else position for axis, position in enumerate(self.at))
        self._enter(value, Member(at, result, stage + 1))
        self.sizes.add(x.size)
        self.aligned.setdefault(x, self.at)
        if x not in self.region.stored:
            self._align(x, self.at)

    def admits(self, value: Value) -> bool:
        return self.may_revisit_rows or same(value.size, self.row_count)

    def shared_elements(self) -> list[Scalar]:
        for_elements = (
            m.element for value, m in self.members.items() if not same(value.size, self.row_count)
        )
        return [*(reduction.term for stage in self.stages for reduction in stage), *for_elements]

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        for_rows = tuple(
            store for value, store in stores.items() if same(value.size, self.row_count)
        )
        for_elements = tuple(store for store in stores.values() if store not in for_rows)
        return problems.ReduceProblem(
            for_rows, self.rows, self.columns, tuple(map(tuple, self.stages)), for_elements
        )


class GemmGroup(Group):
    def start(self, value: Value) -> None:
        a, b, *others = value.operands
        batch, m, n = coordinates("bmn", value.shape)
        self.seam = int(a.shape[2]) if others else 0
        self.k = Coordinate("k", index_of(sum(x.shape[2] for x in (a, *others[:1]))))
        self.a = self._operand([a, *others[:1]], (batch, m, self.k), value)
        self.b = self._operand([b, *others[1:]], (batch, self.k, n), value)
        self.total = self._anchor(value, (batch, m, n))
        self.allows_tf32 = value.dtype == float32 and self.region.settings.allows_tf32(
            value.node.label
        )
        self.is_rounded = isinstance(value.op, RoundedProduct)
        self.twins: tuple[problems.Twin, ...] = ()
        self.row_sums: tuple[Reduction, ...] = ()

    def _operand(
        self, parts: Sequence[Value], axes: Sequence[Coordinate], product: Value
    ) -> GemmOperand:
        buffers, x, at = self.region.buffers, parts[0], tuple(map(position_of, axes))
        self.sizes.add(x.size)
        dtype = self._factor_type(x, product)
        if isinstance(x.op, Weight) and not self.seam:
            return GemmOperand(dtype, weights=buffers.new_home(x).buffer)
        element = self._across_the_seam(parts, at, axes) if self.seam else self._read(x, at)
        inlined = inlined_nodes([x], self.region.stored)
        is_decoded = any(isinstance(node.op, Packed) for node in inlined)
        element = scalar.convert(element, scalar.in_registers(product.dtype))
        return GemmOperand(dtype, element, is_decoded=is_decoded)

    def _across_the_seam(
        self, parts: Sequence[Value], at: At, axes: Sequence[Coordinate]
    ) -> Scalar:
        before, beyond = self.seam - 1 - self.k.index, self.k.index - self.seam
        second = self._read(parts[1], with_axis(at, axes.index(self.k), beyond), (beyond,))
        return scalar.select(scalar.holds([before]), self._read(parts[0], at, (before,)), second)

    def shared_elements(self) -> list[Scalar]:
        operands = self.a, self.b, *(twin.b for twin in self.twins)
        factors = [*(x.value for x in operands if x.value), *(x.term for x in self.row_sums)]
        return [*factors, *(self.members[x].element for x in self.members if x in self.unreadable)]

    def fits(self, value: Value) -> bool:
        """Sums over blocks of rows, as the pass `split_column_sums` writes them."""
        (x,), (batch, m, n) = value.operands, self.axes
        is_narrow = self.a.dtype == self.b.dtype and self.a.dtype in HALVES
        return (
            value.op == Reduce("add", (1,))
            and self.region.settings.sums_in_epilogues(None)
            and is_narrow
            and len(self.unreadable) < _MOST_BLOCK_SUMS
            and batch.extent == 1
            and (rows := block_rows(m.extent)) > 0
            and indices_of(x.shape) == (m.extent // rows, rows, n.extent)
            and self.locate(x, set()) == (m.index // rows, m.index % rows, n.index)
        )

    def add_reduction(self, value: Value) -> None:
        (x,), (_, m, n) = value.operands, self.axes
        rows = block_rows(m.extent)
        term = self._read(x, (m.index // rows, m.index % rows, n.index))
        self._enter(value, Member((m.index // rows, 0, n.index), term))
        self.unreadable.add(value)
        del self.aligned[value]

    def problem(self, stores: Mapping[Value, Store]) -> problems.GemmProblem:
        batch, m, n = self.axes
        elements, sums = self._apart(stores)
        product = batch, m, n, self.k, self.a, self.b, self.total
        return problems.GemmProblem(
            elements,
            *product,
            sums,
            twins=self.twins,
            row_sums=self.row_sums,
            seam=self.seam,
            allows_tf32=self.allows_tf32,
            is_rounded=self.is_rounded,
        )


class AttentionGroup(Group):
    def start(self, value: Value) -> None:
        assert isinstance(value.op, Attend)
        self.op, (scores, values, *others) = value.op, value.operands
        factor, lengths = ([x for x in others if x.ndim == rank] for rank in (3, 1))
        names = ("batch", "row", "feature", "column")
        batch, row, feature, self.column = coordinates(names, [*value.shape, values.shape[1]])
        b, i, e, j = map(position_of, (batch, row, feature, self.column))
        inside = in_order(
            [scores], lambda n: () if isinstance(n.op, (Recomputed, *ANCHORS)) else n.operands
        )
        self.products: list[problems.InnerProduct] = []
        factors = [values]
        for node in (node for node in inside if isinstance(node.op, Recomputed)):
            name, (first, second) = f"product{len(self.products)}", node.operands
            depth = Coordinate("depth", index_of(first.shape[2]))
            m, n = (j, i) if self.op.transposed else (i, j)
            sides = [
                self._factor(first, (b, m, position_of(depth))),
                self._factor(second, (b, position_of(depth), n)),
            ]
            result = scalar.parameter(name, float32, [a.index for a in (batch, row, self.column)])
            left, right = sides[::-1] if self.op.transposed else sides
            self.products.append(problems.InnerProduct(depth, left, right, result))
            self.handed[node.results[0]] = result
            factors += node.operands
        at = (b, j, i) if self.op.transposed else (b, i, j)
        self.score, *self.factor = (self._read(x, at) for x in (scores, *factor))
        ends = [scalar.lookup(self._read(x, (b,)), self.column.extent + 1) for x in lengths]
        self.length = [scalar.from_index(end, int64) for end in ends]
        self.values = self._factor(values, (b, j, e), tuple(end - 1 - j for end in ends))
        types = {self._factor_type(x, value) for x in factors}
        self.dtype = types.pop() if len(types) == 1 else float32
        self.total = self._anchor(value, (batch, row, feature))
        self.statistics = value.node.results[1:]
        for n, x in enumerate(self.statistics):
            result = scalar.parameter(f"statistic{n}", float32, [batch.index, row.index])
            self.members[x] = Member((b, i, 0), result)
        self.unreadable.update(self.statistics)

    def _factor(self, x: Value, at: At, conditions: Conditions = ()) -> Scalar:
        """Zero where a condition is negative."""
        self.sizes.add(x.size)
        element = scalar.convert(self._read(x, at, conditions), float32)
        return scalar.select(scalar.holds(conditions), element, scalar.literal(0, float32))

    def shared_elements(self) -> list[Scalar]:
        sides = (side for product in self.products for side in (product.left, product.right))
        return [*sides, self.score, *self.factor, self.values, *self.length]

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        batch, row, feature = self.axes
        elements, statistics = self._apart(stores)
        return problems.AttentionProblem(
            elements,
            *(batch, row, self.column, feature),
            self.dtype,
            tuple(self.products),
            self.score,
            self.values,
            self.total,
            tuple(self.members[x].element for x in self.statistics),
            statistics,
            next(iter(self.factor), None),
            self.op.zeroes_nan_rows,
            next(iter(self.length), None),
        )


class MatrixGroup(Group):
    """A scan, a sort or a scatter."""

    def start(self, value: Value) -> None:
        row, column = coordinates("rc", value.shape)
        self.op = value.op
        self.inputs = [self._read(value.operands[0], (position_of(row), position_of(column)))]
        if isinstance(value.op, Scatter):
            _, keys, updates = value.operands
            self.entry = Coordinate("e", index_of(keys.shape[0]))
            entry = position_of(self.entry)
            self.inputs += [
                self._read(keys, (entry,)),
                self._read(updates, (entry, position_of(column))),
            ]
        self.result = self._anchor(value, (row, column))

    def shared_elements(self) -> list[Scalar]:
        return self.inputs

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        op, written = self.op, tuple(stores.values())
        (row, column), first = self.axes, self.inputs[0]
        if isinstance(op, Sort):
            return problems.SortProblem(written, row, column, first, op.descending, self.result)
        if isinstance(op, Scan):
            reduction = Reduction(
                self.result, op.combine, identity_of(op.combine, first.dtype), first
            )
            return problems.ScanProblem(written, row, column, reduction)
        assert isinstance(op, Scatter)
        _, key, update = self.inputs
        return problems.ScatterProblem(
            written, row, column, self.entry, first, key, update, op.combine, self.result
        )


class ForestGroup(Group):
    _AXES = (("row", "feature"), ("node", "field"), ("grove", "tree"), ("leaf", "target"))

    def start(self, value: Value) -> None:
        assert isinstance(value.op, Forest)
        self.combine, self.tables = value.op.combine, []
        for x, names in zip(value.operands, self._AXES, strict=True):
            major, minor = coordinates(names, x.shape)
            self.sizes.add(x.size)
            element = self._read(x, (position_of(major), position_of(minor)))
            self.tables.append(problems.Matrix((major, minor), element))
        column = Coordinate("column", index_of(value.shape[1]))
        self.total = self._anchor(value, (self.tables[0].axes[0], column))

    def shared_elements(self) -> list[Scalar]:
        return [table.element for table in self.tables]

    def problem(self, stores: Mapping[Value, Store]) -> Problem:
        keys, nodes, roots, leaves = self.tables
        result = self.combine, identity_of(self.combine, self.total.dtype), self.axes[1], self.total
        return problems.ForestProblem(tuple(stores.values()), keys, nodes, roots, leaves, *result)


_KINDS: dict[type, type[Group]] = {
    Reduce: ReduceGroup,
    Matmul: GemmGroup,
    TwoProducts: GemmGroup,
    RoundedProduct: GemmGroup,
    Attend: AttentionGroup,
    Forest: ForestGroup,
    **dict.fromkeys((Scan, Sort, Scatter), MatrixGroup),
}


def new_group(value: Value, region: Region) -> Group:
    group = _KINDS.get(type(value.op), Group)(region)
    group.start(value)
    return group
