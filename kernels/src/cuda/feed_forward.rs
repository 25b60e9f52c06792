//! Routed experts and dense feed-forward networks.

use super::kernel::{Kernel, product_flops};
use super::lowering::Lowering;
use super::offload::Exchange;
use super::products::{self, Gated, ROUTED_SCALE, panel_kernel};
use super::tuning::{Panel, Split};
use super::{Call, Calls, Unsupported, require, require_at_most, require_multiple};
use crate::weights::layout::{expert_bytes, matrix_bytes, tiles};
use strata_plan::op::{FeedForward, Product, Routed};
use strata_plan::{BufferId, Count, Extent, MAX_USED_EXPERTS};

/// With an `exchange`, the operation's experts are a window's slots.
pub fn lower(lowering: &mut Lowering, op: &FeedForward, exchange: Option<Exchange>) -> Calls {
    require_multiple("the residual's width", op.update.residual.width, 32)?;
    let gated = op.dense.as_ref().map(|dense| Gated {
        gate: dense.gate,
        up: dense.up,
        output: lowering.scratch("dense hidden", Extent::per_token(2 * dense.gate.shape.rows)),
    });
    let dense_gate = op.dense.as_ref().and_then(|dense| dense.output_gate);
    let dense_gate =
        dense_gate.map(|matrix| Product { matrix, output: lowering.scratch("dense gate", Extent::per_token(4)) });
    let Some(routed) = &op.routed else {
        require(dense_gate.is_none(), || "a gated dense network stands without experts".into())?;
        let Some((dense, gated)) = op.dense.as_ref().zip(gated) else { return Ok(Vec::new()) };
        let mut calls = vec![match lowering.pass.chunk {
            true => products::chunk_gated(lowering, op.input, gated)?,
            false => products::window_project(lowering, op.input, &[], Some(gated), 1.0, 1)?,
        }];
        calls.extend(products::project_add(lowering, gated.output, dense.down, op.update)?);
        return Ok(calls);
    };
    require_at_most("the number of experts used", routed.used, MAX_USED_EXPERTS)?;
    require_at_most("the number of experts", routed.router.shape.rows, 2048)?;
    let experts = Experts {
        op,
        routed,
        gated,
        dense_gate,
        router: Product {
            matrix: routed.router,
            output: lowering.scratch("router logits", Extent::per_token(4 * routed.router.shape.rows)),
        },
        weights: lowering.scratch("expert weights", Extent::per_token(4 * routed.used)),
        hidden: lowering.scratch("expert hidden", Extent::per_token(2 * routed.used * routed.gate.rows)),
    };
    if lowering.pass.chunk { experts.chunk(lowering) } else { experts.window(lowering, exchange) }
}

/// A window's routed experts alone, for picks that were made elsewhere: `chosen` has their slots, and `weights` theirs.
pub fn lower_picks(lowering: &mut Lowering, op: &FeedForward, weights: BufferId) -> Result<[Call; 2], Unsupported> {
    let routed = op.routed.as_ref().expect("picks are of routed experts");
    let hidden = lowering.scratch("expert hidden", Extent::per_token(2 * routed.used * routed.gate.rows));
    let router = Product { matrix: routed.router, output: weights };
    let experts = Experts { op, routed, gated: None, dense_gate: None, router, weights, hidden };
    experts.window_products(lowering, routed.chosen, true)
}

/// A network with routed experts, and the scratch that windows and chunks both need.
struct Experts<'a> {
    op: &'a FeedForward,
    routed: &'a Routed,
    gated: Option<Gated>,
    dense_gate: Option<Product>,
    router: Product,
    weights: BufferId,
    hidden: BufferId,
}

impl Experts<'_> {
    fn count(&self) -> u32 {
        self.routed.router.shape.rows
    }

    fn down_offset(&self) -> u64 {
        matrix_bytes(self.routed.gate) + matrix_bytes(self.routed.up)
    }

    fn gate_up_flops(&self) -> u64 {
        2 * u64::from(self.routed.used) * product_flops(self.routed.gate)
    }

    fn sizes<'k>(&self, kernel: Kernel<'k>) -> Kernel<'k> {
        kernel.constant("EXPERTS", self.count()).constant("USED", self.routed.used)
    }

    fn blobs<'k>(&self, kernel: Kernel<'k>, argument: &str) -> Kernel<'k> {
        self.sizes(kernel).read(argument, self.routed.experts).constant("EXPERT_BYTES", expert_bytes(self.routed))
    }

    fn route(&self, lowering: &Lowering) -> Result<Call, Unsupported> {
        let kernel = self.sizes(lowering.kernel("route", "chunk/route", 64)).routing_room(self.count(), 2);
        self.choosing(kernel).launch(lowering.blocks(1, 2), 1, 1)
    }

    fn choosing<'k>(&self, kernel: Kernel<'k>) -> Kernel<'k> {
        kernel
            .read("ROUTER_LOGITS", self.router.output)
            .write("CHOSEN", self.routed.chosen)
            .write("EXPERT_WEIGHTS", self.weights)
    }

    fn window(&self, lowering: &Lowering, exchange: Option<Exchange>) -> Calls {
        let &Self { op, routed, .. } = self;
        let used = routed.used;
        let small: Vec<_> = [self.router].into_iter().chain(self.dense_gate).collect();
        let route = products::window_project(lowering, op.input, &small, self.gated, 1.0, 1)?;

        let slots = exchange.map_or(routed.chosen, |exchange| exchange.slots);
        let routes_apart = exchange.is_some() || lowering.pass.capacity > 1;
        let [gate_up, sum] = self.window_products(lowering, slots, routes_apart)?;
        if let Some(exchange) = exchange {
            let warps = lowering.pass.capacity;
            let post =
                exchange.post(lowering, op, |k| self.choosing(self.sizes(k).routing_room(self.count(), warps)))?;
            let (pull, collect) = (exchange.pull(lowering, routed)?, exchange.collect(lowering, op, used)?);
            return Ok(vec![route, post, pull, gate_up, sum, collect]);
        }
        Ok([route]
            .into_iter()
            .chain(routes_apart.then(|| self.route(lowering)).transpose()?)
            .chain([gate_up, sum])
            .collect())
    }

    /// `slots` gives each pick's blob. Unless it `routes_apart`, the first launch makes the choice and leaves it there.
    fn window_products(
        &self,
        lowering: &Lowering,
        slots: BufferId,
        routes_apart: bool,
    ) -> Result<[Call; 2], Unsupported> {
        let &Self { op, routed, .. } = self;
        let Routed { gate, up, down, used, .. } = *routed;
        // Each block has one token, whatever the window.
        let one_token = |name, file, split: Split| {
            let kernel = lowering.kernel(name, file, 32 * split.warps).registers(split.registers);
            self.blobs(kernel, "EXPERT_BLOBS")
                .constant("WEIGHT_REGISTERS", split.weight_registers)
                .constant("DOWN_AT", self.down_offset())
                .constant("SLOT_COUNT", self.count())
        };
        let split = lowering.tuning.split(&[gate, up], 2, tiles(gate) * used, 1);
        let gate_up = one_token("experts_up", "window/experts_up", split);
        let gate_up = match routes_apart {
            true => gate_up.read("SLOTS", slots).line(
                "constexpr u32 ROUTER_LOGITS = ABSENT, CHOSEN = ABSENT, EXPERT_WEIGHTS = ABSENT, ROUTING_AT = 0;",
            ),
            false => self.choosing(gate_up).routing_room(self.count(), 1).read("SLOTS", None),
        };
        let gate_up = gate_up
            .shape("Gate", gate)
            .shape("Up", up)
            .constant("UP_AT", matrix_bytes(gate))
            .read("INPUT", op.input)
            .write("HIDDEN", self.hidden)
            .shared("CHOSEN_AT", 4)
            .shared("SUMS_AT", 2 * 64 * split.warps)
            .streams(Extent::per_token(used * self.down_offset() as u32))
            .flops(self.gate_up_flops())
            .call([tiles(gate), used, lowering.pass.capacity])?;

        let dense_down = op.dense.as_ref().map(|dense| dense.down);
        let networks = used + u32::from(dense_down.is_some());
        let shapes: Vec<_> = (0..used).map(|_| down).chain(dense_down.map(|matrix| matrix.shape)).collect();
        let staged_bytes = lowering.tuning.staged_bytes(&shapes);
        let mut split = Split { warps: networks, ..lowering.tuning.split(&shapes, 1, 1, 1) };
        split.registers += 16;
        let mut sum = one_token("experts_down", "window/experts_down", split)
            .shape("Down", down)
            .optional_matrix("DenseDown", "DENSE_DOWN", dense_down, "Down")
            .read("SLOTS", slots)
            .read("EXPERT_WEIGHTS", self.weights)
            .read("HIDDEN", self.hidden)
            .read("DENSE_HIDDEN", self.gated.map(|gated| gated.output))
            .read("DENSE_GATE", self.dense_gate.map(|product| product.output))
            .updates(op.update)
            .constant("STAGED", staged_bytes > 0)
            .shared("STAGED_AT", staged_bytes)
            .shared("SUMS_AT", 64 * split.warps)
            .shared("WEIGHTS_AT", 4 * split.warps)
            .flops(self.gate_up_flops() / 2)
            .call([tiles(down), lowering.pass.capacity, 1])?;
        sum.traffic = Extent::per_token(used * matrix_bytes(down) as u32);
        Ok([gate_up, sum])
    }

    fn chunk(&self, lowering: &mut Lowering) -> Calls {
        let &Self { op, routed, .. } = self;
        let Routed { gate, up, down, used, .. } = *routed;
        let (up_panel, down_panel) = (lowering.tuning.expert_panel(&[gate, up]), lowering.tuning.expert_panel(&[down]));
        let batch_count = Count { fixed: self.count(), per_token: used, divisor: up_panel.tokens };
        let batches = lowering.scratch("expert batches", Extent::fixed(16 * batch_count.at(lowering.pass.capacity)));
        let order = lowering.scratch("picks by expert", Extent::per_token(4 * used));
        let results = lowering.scratch("expert results", Extent::per_token(2 * used * down.rows));
        let dense = op.dense.as_ref().zip(self.gated).map(|(dense, gated)| {
            (
                gated,
                Product {
                    matrix: dense.down,
                    output: lowering.scratch("dense result", Extent::per_token(4 * down.rows)),
                },
            )
        });

        let small: Vec<_> = [self.router].into_iter().chain(self.dense_gate).collect();
        let mut calls = products::project(lowering, op.input, &small, 1.0, 1)?;
        calls.push(self.route(lowering)?);
        calls.push(
            self.sizes(lowering.kernel("group", "chunk/group", 1024))
                .constant("TOKENS", up_panel.tokens)
                .read("CHOSEN", routed.chosen)
                .write("BATCHES", batches)
                .write("ORDER", order)
                .shared("COUNTS_AT", 4 * self.count().next_multiple_of(1024))
                .shared("ROOM_AT", 4 * 64)
                .call([1, 1, 1])?,
        );
        let batched = |name, file, panel: Panel, bytes: u64| {
            self.blobs(panel_kernel(lowering, name, file, panel, true), "WEIGHTS")
                .shared("STAGES_AT", panel.stage_bytes())
                .constant("COPIES", 1u32)
                .read("BATCHES", batches)
                .read("ORDER", order)
                .streams(Extent::fixed(u64::from(self.count()) * bytes))
        };
        calls.push(
            batched("chunk_experts_up", "chunk/gate_up", up_panel, self.down_offset())
                .shape("Gate", gate)
                .shape("Up", up)
                .constant("UP_AT", matrix_bytes(gate))
                .read("UP_WEIGHTS", None)
                .read("INPUT", op.input)
                .write("OUTPUT", self.hidden)
                .flops(self.gate_up_flops())
                .launch(tiles(gate).div_ceil(up_panel.warps), batch_count, 1)?,
        );
        calls.push(
            batched("chunk_experts_down", "chunk/project", down_panel, matrix_bytes(down))
                .shape("Weights", down)
                .constant("MATRIX_AT", self.down_offset())
                .float("SCALE", 1.0 / ROUTED_SCALE)
                .read("INPUT", self.hidden)
                .read("EXPERT_WEIGHTS", self.weights)
                .write("OUTPUT", results)
                .shared("PICKS_AT", 8 * down_panel.tokens)
                .flops(self.gate_up_flops() / 2)
                .launch(tiles(down).div_ceil(2 * down_panel.warps), batch_count, 1)?,
        );
        if let Some((gated, product)) = dense {
            calls.push(products::chunk_gated(lowering, op.input, gated)?);
            calls.push(products::chunk_project(lowering, gated.output, product, 1.0, 1)?);
        }
        let (dense_result, dense_gate) =
            (dense.map(|(_, product)| product.output), self.dense_gate.map(|product| product.output));
        calls.push(products::combine(lowering, op.update, dense_result, dense_gate, Some((results, used)))?);
        Ok(calls)
    }
}
