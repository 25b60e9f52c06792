//! Proves that a plan stays inside its memory and its machine's limits, at the worst position and token count.
//!
//! It shares no logic with the planner. It takes any decoded plan, so its arithmetic saturates or is 128 bits wide.
//! [`Rule`] lists what it proves. Each module relies on the checks of those that [`verify`] calls before it.

/// Returns a [`VerifyError`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $rule:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::verify::VerifyError { rule: $crate::Rule::$rule, message: format!($($message)+) });
        }
    };
}

mod budgets;
mod encoder;
mod flow;
mod launches;
mod memory;
mod needs;
mod offload;
mod operations;
mod paging;
mod peer;
mod pipeline;
mod shapes;
mod steps;

pub use operations::check_shapes;

use crate::abi::{Abi, MAX_ROWS, MAX_SEQUENCES};
use crate::{Access, Buffer, BufferId, Place, Plan, Program, ProgramKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// Every index names something that exists, and every count is in range.
    Structure,
    /// Planned bytes fit each GPU's budget, the host's and the pinned one.
    Budget,
    /// Every buffer lies inside its arena, every weight inside its file and every access inside its buffer.
    Bounds,
    /// A step touches only memory that its queue can address.
    Owner,
    /// Weights are never written, ports are where the runtime looks for them, and state is as large as its sequences need.
    Role,
    /// Buffers that are live together share no byte.
    Overlap,
    /// Two steps that touch a byte, one of them to write it, are ordered.
    Order,
    /// Scratch is written before it is read.
    Unwritten,
    /// Grids, threads, shared memory and registers are within the GPU's limits, by what the cubin itself says.
    Limit,
    /// No index that is computed in 32 bits can wrap.
    Wrap,
    /// An operation's shapes agree, and its steps together declare all that it touches.
    Operation,
    /// No step can leave a copy of a paged cache that differs from the cache.
    Stale,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct VerifyError {
    pub rule: Rule,
    pub message: String,
}

impl VerifyError {
    fn within(self, place: impl std::fmt::Display) -> Self {
        Self { rule: self.rule, message: format!("{place}: {}", self.message) }
    }
}

type Verdict<T = ()> = Result<T, VerifyError>;

/// A plan that has passed [`verify`]. There is no other way to make one, and none to change it.
#[derive(Debug)]
pub struct Verified<T>(T);

impl Verified<Plan> {
    pub fn new(plan: Plan) -> Result<Self, VerifyError> {
        verify(&plan).map(|()| Self(plan))
    }
}

impl<T> std::ops::Deref for Verified<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

pub fn verify(plan: &Plan) -> Result<(), VerifyError> {
    check(plan, true)
}

/// All that can be proved of a plan whose kernels are not compiled yet.
pub fn verify_without_cubins(plan: &Plan) -> Result<(), VerifyError> {
    check(plan, false)
}

fn check(plan: &Plan, cubins: bool) -> Verdict {
    check_model(plan)?;
    memory::check(plan)?;
    budgets::check(plan)?;
    for (index, kernel) in plan.kernels.iter().enumerate() {
        launches::check_kernel(kernel, cubins)
            .map_err(|error| error.within(format!("kernel {index} ({})", kernel.name)))?;
    }
    for program in &plan.programs {
        check_program(Scope { plan, program })
            .map_err(|error| error.within(format!("{:?} program of {}", program.kind, program.capacity)))?;
    }
    encoder::check(plan)?;
    paging::check(plan)?;
    peer::check(plan)
}

fn check_model(plan: &Plan) -> Verdict {
    let (abi, crate::Model { context, sequences, pool, vocabulary: logits, .. }) = (plan.abi, plan.model.clone());
    require!(
        [Abi::FIRST, Abi::CURRENT].contains(&abi),
        Structure,
        "it has {abi:?}, and this program {:?}",
        Abi::CURRENT
    );
    // The upper limit leaves room to add a chunk to any position in 32 bits.
    require!((1..=1 << 30).contains(&context), Structure, "the context is {context}, and must be from 1 to 2^30");
    require!((context..=1 << 30).contains(&pool), Bounds, "its KV pool of {pool} must be from the context to 2^30");
    require!((1..=MAX_SEQUENCES).contains(&sequences), Structure, "it has {sequences} sequences, of {MAX_SEQUENCES}");
    let alone = (sequences, pool) == (1, context);
    require!(alone || abi.has_row_table(), Structure, "its kernels know only one sequence, at the start of the pool");
    require!(logits > 0, Structure, "the model has no logits");
    let vocabulary = &plan.text.vocabulary;
    let (tokens, kinds) = (vocabulary.tokens.len(), vocabulary.kinds.len());
    require!(tokens == kinds, Structure, "the vocabulary has {tokens} tokens and {kinds} token kinds");
    for &token in vocabulary.begin.iter().chain(&vocabulary.ends) {
        require!((token as usize) < tokens, Structure, "special token {token} is past the vocabulary's {tokens}");
    }
    for kind in [ProgramKind::Decode, ProgramKind::Prefill, ProgramKind::Head] {
        require!(plan.programs.iter().any(|program| program.kind == kind), Structure, "there is no {kind:?} program");
    }
    Ok(())
}

fn check_program(scope: Scope) -> Verdict {
    let program = scope.program;
    let most = match program.kind {
        ProgramKind::Prefill => 1 << 30,
        ProgramKind::Encode => crate::MAX_IMAGE_TOKENS,
        ProgramKind::Decode if scope.plan.abi.has_row_table() => MAX_ROWS,
        ProgramKind::Decode | ProgramKind::Head => scope.plan.abi.rollback,
        ProgramKind::Peer => scope.plan.abi.mailbox_rows,
        ProgramKind::Draft => 1,
    };
    require!((1..=most).contains(&program.capacity), Structure, "its capacity must be from 1 to {most}");
    for (index, operation) in program.operations.iter().enumerate() {
        check_shapes(&operation.op)
            .and_then(|()| needs::check_operation(scope, &operation.op))
            .map_err(|error| error.within(format!("operation {index} ({})", operation.name)))?;
    }
    for (index, step) in program.steps.iter().enumerate() {
        steps::check(scope, step).map_err(|error| error.within(scope.describe_step(index)))?;
    }
    offload::check_program(scope)?;
    pipeline::check(scope)?;
    flow::check(scope)?;
    needs::check_program(scope)
}

fn buffer(plan: &Plan, id: BufferId) -> Verdict<&Buffer> {
    require!(id.index() < plan.buffers.len(), Structure, "there is no buffer {}, only {}", id.0, plan.buffers.len());
    Ok(&plan.buffers[id.index()])
}

fn place(plan: &Plan, buffer: &Buffer) -> Place {
    plan.arenas[buffer.arena as usize].place
}

#[derive(Clone, Copy)]
struct Scope<'a> {
    plan: &'a Plan,
    program: &'a Program,
}

impl Scope<'_> {
    /// Its runs start at position 0, and belong to no sequence.
    fn is_stateless(self) -> bool {
        matches!(self.program.kind, ProgramKind::Head | ProgramKind::Encode)
    }

    /// The largest `start + tokens` of any run.
    fn last_end(self) -> u32 {
        if self.is_stateless() { self.program.capacity } else { self.plan.model.pool }
    }

    /// Extents never shrink as position and token count grow, so this bounds every run. The span must not be 0.
    fn worst_bytes(self, access: &Access) -> u128 {
        let extent = access.extent;
        u128::from(extent.fixed)
            + u128::from(extent.per_token) * u128::from(self.program.capacity)
            + u128::from(extent.per_span) * u128::from(self.last_end() / extent.span)
    }

    fn describe_step(self, index: usize) -> String {
        match self.program.steps[index].operation.and_then(|operation| self.program.operations.get(operation as usize))
        {
            Some(crate::Operation { name, layer: Some(layer), .. }) => format!("step {index} ({name}, layer {layer})"),
            Some(operation) => format!("step {index} ({})", operation.name),
            None => format!("step {index}"),
        }
    }
}
