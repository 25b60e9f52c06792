//! Routed experts and dense feed-forward networks.

use super::gemm::{self, Activations, Format};
use super::kernel::{Kernel, product_flops};
use super::lowering::Lowering;
use super::matmul::{self, ROUTED_SCALE, SwiGlu};
use super::offload::{Exchange, StagedExperts, Staging};
use super::tuning::{GemmConfig, GemvConfig};
use super::{Call, Calls, Lower, Unsupported, require, require_at_most, require_multiple};
use strata_plan::op::{FeedForward, Projection, Routed};
use strata_plan::{BufferId, Count, Extent, Handover, MAX_USED_EXPERTS, Mode};
use strata_quant::layout::{expert_bytes, matrix_bytes, tiles};

/// With an `exchange`, the operation's experts are a decode step's slots.
/// With `staging`, a prefill chunk finds them in its groups.
pub fn lower(lowering: &mut Lowering, op: &FeedForward, exchange: Option<Exchange>, staging: Option<Staging>) -> Calls {
    require_multiple("the residual's width", op.update.residual.width, 32)?;
    let swiglu = op.dense.as_ref().map(|dense| {
        let format = lowering.tuning.format(&[dense.gate.shape, dense.up.shape, dense.down.shape]);
        let output = Activations::scratch(lowering, "dense hidden", 1, dense.gate.shape.rows, format);
        SwiGlu { gate: dense.gate, up: dense.up, output }
    });
    let dense_gate = op.dense.as_ref().and_then(|dense| dense.output_gate);
    let dense_gate =
        dense_gate.map(|matrix| Projection { matrix, output: lowering.scratch("dense gate", Extent::per_token(4)) });
    let Some(routed) = &op.routed else {
        require(dense_gate.is_none(), || "a gated dense network stands without experts".into())?;
        let Some((dense, swiglu)) = op.dense.as_ref().zip(swiglu) else { return Ok(Vec::new()) };
        let (mut input, mut calls) = (gemm::Input::new(op.input, dense.gate.shape.columns), Vec::new());
        let input = input.read_as(lowering, swiglu.output.format, &mut calls)?;
        calls.push(match lowering.pass.prefill {
            true => gemm::swiglu(lowering, input, swiglu)?,
            false => matmul::gemv(lowering, op.input, &[], Some(swiglu), 1.0, 1)?,
        });
        calls.extend(matmul::linear_add(lowering, swiglu.output, dense.down, op.update)?);
        return Ok(calls);
    };
    require_at_most("the number of experts used", routed.used, MAX_USED_EXPERTS)?;
    require_at_most("the number of experts", routed.router.shape.rows, 2048)?;
    let experts = Experts {
        op,
        routed,
        swiglu,
        dense_gate,
        router: Projection {
            matrix: routed.router,
            output: lowering.scratch("router logits", Extent::per_token(4 * routed.router.shape.rows)),
        },
        weights: lowering.scratch("expert weights", Extent::per_token(4 * routed.used)),
        hidden: hidden_scratch(lowering, routed),
    };
    if lowering.pass.prefill { experts.prefill(lowering, staging) } else { experts.decode(lowering, exchange) }
}

/// A decode step's routed experts alone, for assignments that were made elsewhere.
/// `chosen` has their slots, and `weights` theirs.
pub fn lower_assignments(
    lowering: &mut Lowering,
    op: &FeedForward,
    weights: BufferId,
) -> Result<[Call; 2], Unsupported> {
    let routed = op.routed.as_ref().expect("picks are of routed experts");
    let hidden = hidden_scratch(lowering, routed);
    let router = Projection { matrix: routed.router, output: weights };
    let experts = Experts { op, routed, swiglu: None, dense_gate: None, router, weights, hidden };
    experts.expert_gemvs(lowering, routed.chosen, true)
}

fn hidden_scratch(lowering: &mut Lowering, routed: &Routed) -> Activations {
    let format = lowering.tuning.format(&[routed.gate, routed.up, routed.down]);
    Activations::scratch(lowering, "expert hidden", routed.used, routed.gate.rows, format)
}

/// A network with routed experts, and the scratch that decode and prefill both need.
struct Experts<'a> {
    op: &'a FeedForward,
    routed: &'a Routed,
    swiglu: Option<SwiGlu>,
    dense_gate: Option<Projection>,
    router: Projection,
    weights: BufferId,
    hidden: Activations,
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

    fn blobs<'k>(&self, kernel: Kernel<'k>, argument: &str, buffer: BufferId) -> Kernel<'k> {
        self.sizes(kernel).read(argument, buffer).constant("EXPERT_BYTES", expert_bytes(self.routed))
    }

    fn route(&self, lowering: &Lowering) -> Result<Call, Unsupported> {
        let warps = lowering.tuning.table.route_warps;
        let kernel =
            self.sizes(lowering.kernel("route", "prefill/route", 32 * warps)).routing_room(self.count(), warps);
        self.choosing(kernel).launch(lowering.blocks(1, warps), 1, 1)
    }

    fn choosing<'k>(&self, kernel: Kernel<'k>) -> Kernel<'k> {
        kernel
            .read("ROUTER_LOGITS", self.router.output)
            .write("CHOSEN", self.routed.chosen)
            .write("EXPERT_WEIGHTS", self.weights)
    }

    fn decode(&self, lowering: &Lowering, exchange: Option<Exchange>) -> Calls {
        let &Self { op, routed, .. } = self;
        let used = routed.used;
        let next_router = exchange.and_then(|exchange| exchange.predicted).map(|(router, _)| router);
        let small: Vec<_> = [self.router].into_iter().chain(next_router).chain(self.dense_gate).collect();
        let route = matmul::gemv(lowering, op.input, &small, self.swiglu, 1.0, 1)?;

        let slots = exchange.map_or(routed.chosen, |exchange| exchange.slots);
        let routes_apart = exchange.is_some() || lowering.pass.capacity > 1;
        let [gate_up, sum] = self.expert_gemvs(lowering, slots, routes_apart)?;
        if let Some(exchange) = exchange {
            let post = exchange
                .post(lowering, op, |k, warps| self.choosing(self.sizes(k).routing_room(self.count(), warps)))?;
            let ([receive, pull], collect) = (exchange.pull(lowering, routed)?, exchange.collect(lowering, op, used)?);
            return Ok(vec![route, post, receive, pull, gate_up, sum, collect]);
        }
        Ok([route]
            .into_iter()
            .chain(routes_apart.then(|| self.route(lowering)).transpose()?)
            .chain([gate_up, sum])
            .collect())
    }

    /// `slots` gives each assignment's blob.
    /// Unless it `routes_apart`, the first launch makes the choice and leaves it there.
    fn expert_gemvs(&self, lowering: &Lowering, slots: BufferId, routes_apart: bool) -> Result<[Call; 2], Unsupported> {
        let &Self { op, routed, .. } = self;
        let Routed { gate, up, down, used, .. } = *routed;
        // Each block has one token, however many the step has.
        let one_token = |name, file, config: GemvConfig| {
            let kernel = lowering.kernel(name, file, 32 * config.warps).registers(config.registers);
            self.blobs(kernel, "EXPERT_BLOBS", routed.experts)
                .constant("WEIGHT_REGISTERS", config.weight_registers)
                .constant("DOWN_AT", self.down_offset())
                .constant("SLOT_COUNT", self.count())
        };
        let config = lowering.tuning.gemv(&[gate, up], 2, tiles(gate) * used, 1);
        let (sums_bytes, assignments) = (2 * 64 * config.warps, lowering.pass.capacity * used);
        let config = lowering.tuning.with_tiles(config, sums_bytes, |own| assignments * tiles(gate).div_ceil(own));
        let gate_up = one_token("experts_up", "decode/experts_up", config);
        let gate_up = match routes_apart {
            true => gate_up
                .read("SLOTS", slots)
                .routing_room(self.count(), 0)
                .line("constexpr u32 ROUTER_LOGITS = ABSENT, CHOSEN = ABSENT, EXPERT_WEIGHTS = ABSENT;"),
            false => self.choosing(gate_up).routing_room(self.count(), 1).read("SLOTS", None),
        };
        let gate_up = gate_up
            .shape("Gate", gate)
            .shape("Up", up)
            .constant("UP_AT", matrix_bytes(gate))
            .read("INPUT", op.input)
            .write("HIDDEN", self.hidden.buffer)
            .shared("CHOSEN", 4)
            .constant("TILES", config.tiles)
            .shared("SUMS", config.tiles * sums_bytes)
            .streams(Extent::per_token(used * self.down_offset() as u32))
            .flops(self.gate_up_flops())
            .call([lowering.pass.capacity, used, tiles(gate).div_ceil(config.tiles)])?;

        let dense_down = op.dense.as_ref().map(|dense| dense.down);
        let networks = used + u32::from(dense_down.is_some());
        let shapes: Vec<_> = (0..used).map(|_| down).chain(dense_down.map(|matrix| matrix.shape)).collect();
        let staged_bytes = lowering.tuning.staged_bytes(&shapes);
        let mut config = GemvConfig { warps: networks, ..lowering.tuning.gemv(&shapes, 1, 1, 1) };
        config.registers += lowering.tuning.table.experts_down_extra_registers;
        let mut sum = one_token("experts_down", "decode/experts_down", config)
            .shape("Down", down)
            .optional_matrix("DenseDown", "DENSE_DOWN", dense_down, "Down")
            .read("SLOTS", slots)
            .read("EXPERT_WEIGHTS", self.weights)
            .read("HIDDEN", self.hidden.buffer)
            .read("DENSE_HIDDEN", self.swiglu.map(|swiglu| swiglu.output.buffer))
            .read("DENSE_GATE", self.dense_gate.map(|product| product.output))
            .updates(op.update)
            .constant("STAGED", staged_bytes > 0)
            .shared("STAGED", staged_bytes)
            .shared("SUMS", 64 * config.warps)
            .shared("WEIGHTS", 4 * config.warps)
            .flops(self.gate_up_flops() / 2)
            .call([lowering.pass.capacity, tiles(down), 1])?;
        sum.traffic = Extent::per_token(used * matrix_bytes(down) as u32);
        Ok([gate_up, sum])
    }

    fn prefill(&self, lowering: &mut Lowering, staging: Option<Staging>) -> Calls {
        let &Self { op, routed, .. } = self;
        let Routed { gate, up, down, used, .. } = *routed;
        let [up_config, down_config] = lowering.tuning.expert_gemms([gate, up, down]);
        // Any group of experts may get all the assignments.
        let most_batches = |experts| Count { fixed: experts, per_token: used, divisor: up_config.tokens };
        let batches = lowering
            .scratch("expert batches", Extent::fixed(16 * most_batches(self.count()).at(lowering.pass.capacity)));
        let whole = [StagedExperts { experts: 0..self.count(), buffer: routed.experts }];
        let groups = staging.map_or(&whole[..], |staging| staging.groups);
        let first_batches = (groups.len() > 1)
            .then(|| lowering.scratch("first batch of each expert", Extent::fixed(4 * u64::from(self.count()))));
        let order = lowering.scratch("picks by expert", Extent::per_token(4 * used));
        let results = lowering.scratch("expert results", Extent::per_token(2 * used * down.rows));
        let dense = op.dense.as_ref().zip(self.swiglu).map(|(dense, swiglu)| {
            (
                swiglu,
                Projection {
                    matrix: dense.down,
                    output: lowering.scratch("dense result", Extent::per_token(4 * down.rows)),
                },
            )
        });

        let small: Vec<_> = [self.router].into_iter().chain(self.dense_gate).collect();
        let mut input = gemm::Input::new(op.input, gate.columns);
        let mut calls = matmul::linear(lowering, &mut input, &small, 1.0, 1)?;
        calls.push(self.route(lowering)?);
        calls.extend(staging.map(|staging| staging.hand_over(lowering, op.input, used)).transpose()?);
        calls.push(
            self.sizes(lowering.kernel("group", "prefill/group", 1024))
                .constant("TOKENS", up_config.tokens)
                .read("CHOSEN", routed.chosen)
                .write("BATCHES", batches)
                .write("FIRST_BATCHES", first_batches)
                .write("ORDER", order)
                .read("HANDOVER", staging.map(|staging| staging.handover))
                .constant("FLAGS_AT", Handover::FLAGS)
                .streams(Extent::per_token(8 * used))
                .shared("COUNTS", 4 * self.count().next_multiple_of(1024))
                .shared("ROOM", 4 * 64)
                .call([1, 1, 1])?,
        );
        let routed_input = input.read_as(lowering, self.hidden.format, &mut calls)?;
        let (up_name, down_name) = match self.hidden.format == Format::Int8 {
            true => ("chunk_experts_up_int8", "chunk_experts_down_int8"),
            false => ("chunk_experts_up", "chunk_experts_down"),
        };
        for StagedExperts { experts, buffer } in groups {
            let (count, share) =
                (experts.len() as u32, |all: u64| all * experts.len() as u64 / u64::from(self.count()));
            let batched = |name, file, config: GemmConfig, bytes: u64| {
                self.blobs(gemm::kernel(lowering, name, file, config, true), "WEIGHTS", *buffer)
                    .scalar(0, experts.start)
                    .scalar(1, count)
                    .constant("COPIES", 1u32)
                    .read("BATCHES", batches)
                    .read("FIRST_BATCHES", first_batches)
                    .read("ORDER", order)
                    .streams(Extent::fixed(u64::from(count) * bytes))
            };
            let gate_up = batched(up_name, "prefill/gate_up", up_config, self.down_offset())
                .shape("Gate", gate)
                .shape("Up", up)
                .constant("UP_AT", matrix_bytes(gate))
                .read("UP_WEIGHTS", None)
                .read("INPUT", routed_input.buffer)
                .write("OUTPUT", self.hidden.buffer)
                .flops(self.gate_up_flops())
                .launch(tiles(gate).div_ceil(up_config.warps), most_batches(count), 1)?;
            let linear = batched(down_name, "prefill/project", down_config, matrix_bytes(down))
                .shape("Weights", down)
                .constant("MATRIX_AT", self.down_offset())
                .float("SCALE", 1.0 / ROUTED_SCALE)
                .read("INPUT", self.hidden.buffer)
                .read("EXPERT_WEIGHTS", self.weights)
                .argument("OUTPUT", Some(results), if experts.start == 0 { Mode::Write } else { Mode::Update })
                .shared("ASSIGNMENTS", 8 * down_config.tokens)
                .flops(self.gate_up_flops() / 2)
                .launch(tiles(down).div_ceil(2 * down_config.warps), most_batches(count), 1)?;
            calls.extend([gate_up, linear].map(|call| Call { flops_per_token: share(call.flops_per_token), ..call }));
        }
        calls.extend(staging.map(|staging| staging.take_back(lowering, [self.weights, results], used)).transpose()?);
        if let Some((swiglu, product)) = dense {
            let input = input.read_as(lowering, swiglu.output.format, &mut calls)?;
            calls.push(gemm::swiglu(lowering, input, swiglu)?);
            calls.push(gemm::linear(lowering, swiglu.output, product, 1.0, 1)?);
        }
        let (dense_result, dense_gate) =
            (dense.map(|(_, product)| product.output), self.dense_gate.map(|product| product.output));
        calls.push(matmul::combine(lowering, op.update, dense_result, dense_gate, Some((results, used)))?);
        Ok(calls)
    }
}

impl Lower for FeedForward {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        lower(lowering, self, None, None)
    }
}
