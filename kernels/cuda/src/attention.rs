//! Attention: filling the caches, selecting blocks, and attending.

use super::flash::Flash;
use super::kernel::Kernel;
use super::lowering::Lowering;
use super::paging::{self, Source};
use super::{Call, Calls, Lower, Unsupported, require_at_most, require_multiple, watchdog};
use strata_plan::op::{Attention, Indexer, KvFormat, Queries, Rope, Selection};
use strata_plan::{BufferId, Count, Device, Extent, Mode};

/// As in `attention/attended.cuh`.
const TILE_KEYS: u32 = 64;
/// What every card's shared memory has to spare beside FlashAttention's tiles.
const MOST_MASK_BYTES: u32 = 16 << 10;

impl Lower for Attention {
    fn lower(&self, lowering: &mut Lowering) -> Calls {
        require_multiple("the attention head width", self.head_width, 32)?;
        require_at_most("the attention head width", self.head_width, 256)?;
        require_multiple("the rotated width", self.rope.width(), 2)?;
        if let Some(indexer) = &self.indexer {
            require_multiple("the indexer's width", indexer.width, 32)?;
            require_at_most("the rotated width", self.rope.width(), indexer.width)?;
        }
        paging::declare(lowering, self);
        let Some(queries) = &self.queries else { return Ok(vec![prepare(lowering, self, None, None)?]) };
        require_multiple("the number of query heads", queries.heads, self.kv_heads)?;
        let ready = lowering.scratch("queries", Extent::per_token(2 * queries.heads * self.head_width));
        let indexed = queries.selection.as_ref().zip(self.indexer.as_ref()).map(|(selection, indexer)| {
            (
                selection,
                indexer,
                lowering.scratch("indexer queries", Extent::per_token(2 * selection.heads * indexer.width)),
            )
        });
        let mut calls = vec![prepare(lowering, self, Some(ready), indexed.map(|(.., ready)| ready))?];
        if let Some((selection, indexer, ready)) = indexed {
            calls.extend(select(lowering, selection, indexer, ready)?);
        }
        let source = paging::bring(lowering, self, &mut calls)?;
        let causal = causal_positions(lowering, self, queries);
        if causal > 0 {
            calls.extend(attend_causally(lowering, self, queries, ready, source, causal)?);
        }
        if causal < lowering.pass.context {
            calls.extend(attend(lowering, self, queries, ready, source, causal)?);
        }
        Ok(calls)
    }
}

/// How many of a sequence's first positions FlashAttention takes.
fn causal_positions(lowering: &Lowering, op: &Attention, queries: &Queries) -> u32 {
    let Some(masked) = op.half_selected_depth().filter(|_| lowering.pass.prefill) else {
        return if lowering.pass.prefill { lowering.pass.context } else { 0 };
    };
    let has_whole_blocks_in_a_word = op.indexer.as_ref().is_some_and(|indexer| 32u32.is_multiple_of(indexer.block));
    if has_whole_blocks_in_a_word && mask_bytes(lowering, op, queries, masked) <= MOST_MASK_BYTES { masked } else { 0 }
}

fn mask_bytes(lowering: &Lowering, op: &Attention, queries: &Queries, positions: u32) -> u32 {
    let rows = lowering.tuning.table.flash(op.head_width).rows();
    (4 * (rows.div_ceil(queries.heads / op.kv_heads) + 1)).saturating_mul(positions.div_ceil(32) | 1)
}

fn sizes<'a>(kernel: Kernel<'a>, op: &Attention) -> Kernel<'a> {
    let cache_bits: u32 = match op.format {
        KvFormat::F16 => 16,
        KvFormat::Int8 => 8,
        KvFormat::Q4 => 4,
    };
    kernel
        .constant("KV_HEADS", op.kv_heads)
        .constant("HEAD_WIDTH", op.head_width)
        .constant("HEADS", op.queries.as_ref().map_or(0, |queries| queries.heads))
        .constant("GATED", op.queries.as_ref().is_some_and(|queries| queries.gated))
        .constant("BLOCK", op.indexer.as_ref().map_or(1, |indexer| indexer.block))
        .constant("CACHE_BITS", cache_bits)
        .constant("ROW_BYTES", op.format.row_bytes(op.head_width))
        .note(format_args!("{:?} cache", op.format))
}

pub fn rope_tables(rope: &Rope) -> String {
    let turns: String =
        rope.pairs.iter().map(|pair| format!("{:e},", pair.frequency / std::f64::consts::TAU)).collect();
    let axes: String = rope.pairs.iter().map(|pair| format!("{},", pair.axis)).collect();
    format!("DEVICE_TABLE double TURNS_PER_POSITION[] = {{{turns}}};\nDEVICE_TABLE u8 ROPE_AXES[] = {{{axes}}};")
}

fn prepare(
    lowering: &Lowering,
    op: &Attention,
    ready: Option<BufferId>,
    index_ready: Option<BufferId>,
) -> Result<Call, Unsupported> {
    let (queries, indexer) = (op.queries.as_ref(), op.indexer.as_ref());
    let selection = queries.and_then(|queries| queries.selection.as_ref());
    let index_heads = selection.map_or(0, |selection| selection.heads);
    let jobs =
        2 * op.kv_heads + queries.map_or(0, |queries| queries.heads) + index_heads + u32::from(indexer.is_some());
    let hadamard_width = op.format.hadamard_width(op.head_width);
    let warps = lowering.tuning.table.attention_prepare_warps;
    sizes(lowering.kernel("attention_prepare", "attention/prepare", 32 * warps), op)
        .constant("INDEX_HEADS", index_heads)
        .constant("INDEX_WIDTH", indexer.map_or(op.head_width, |indexer| indexer.width))
        .float("EPSILON", op.epsilon)
        .constant("ROPE_WIDTH", op.rope.width())
        .constant("ROPE_INTERLEAVED", op.rope.interleaved)
        .float("ROPE_MAGNITUDE", op.rope.magnitude)
        .line(rope_tables(&op.rope))
        .read("ROPE_FACTORS", op.rope.factors)
        .read("KEYS", op.keys)
        .read("VALUES", op.values)
        .read("KEY_NORM_WEIGHT", op.key_norm)
        .constant("HADAMARD_WIDTH", hadamard_width)
        .float("HADAMARD_SCALE", (hadamard_width as f32).sqrt().recip())
        .update("CACHE", op.cache)
        .update("STAGED", op.paging.and_then(|paging| paging.staged))
        .update("DIRECTORY", op.paging.map(|paging| paging.directory))
        .read("QUERIES", queries.map(|queries| queries.input))
        .read("QUERY_NORM_WEIGHT", queries.and_then(|queries| queries.norm_weight))
        .write("READY_QUERIES", ready)
        .read("RAW_KEYS", indexer.map(|indexer| indexer.raw_keys))
        .read("INDEX_KEY_NORM_WEIGHT", indexer.map(|indexer| indexer.norm_weight))
        .update("RAW_KEY_RING", indexer.map(|indexer| indexer.ring))
        .update("ROPE_RING", indexer.and_then(|indexer| indexer.rope_ring))
        .update("BLOCK_KEYS", indexer.map(|indexer| indexer.block_keys))
        .read("INDEX_QUERIES", selection.map(|selection| selection.queries))
        .read("INDEX_QUERY_NORM_WEIGHT", selection.map(|selection| selection.norm_weight))
        .write("READY_INDEX_QUERIES", index_ready)
        .shared("PARTNERS", 4 * warps * op.rope.width().next_multiple_of(32))
        .shared("KV_ROWS", warps * op.format.row_bytes(op.head_width))
        .launch(jobs.div_ceil(warps), lowering.blocks(1, 1), 1)
}

fn select(lowering: &mut Lowering, selection: &Selection, indexer: &Indexer, ready: BufferId) -> Calls {
    let (table, capacity) = (lowering.tuning.table, lowering.pass.capacity);
    let stride = (lowering.pass.context / indexer.block).max(1).next_multiple_of(16);
    let batch = ((table.score_mib << 20) / 4 / stride / 64 * 64).max(64).min(capacity);
    let scores = lowering.scratch("block scores", Extent::fixed(4 * u64::from(batch) * u64::from(stride)));
    let (token_warps, blocks_per_sm, select_threads) = match lowering.pass.prefill {
        true => (table.score_token_warps, table.prefill_score_blocks_per_sm, table.prefill_select_threads),
        false => (1, table.decode_score_blocks_per_sm, table.decode_select_threads),
    };
    let token_blocks = batch.div_ceil(8 * token_warps);
    let key_blocks = (lowering.tuning.multiprocessors * blocks_per_sm).div_ceil(token_blocks).min(stride.div_ceil(128));
    let mut calls = Vec::new();
    for first in (0..capacity).step_by(batch as usize) {
        let kernel = |name, file, threads| {
            lowering
                .kernel(name, file, threads)
                .scalar(0, first)
                .constant("BLOCK", indexer.block)
                .constant("KEPT", selection.kept)
                .constant("SCORE_STRIDE", stride)
        };
        let mut score = kernel("score_blocks", "attention/score", 256)
            .constant("INDEX_HEADS", selection.heads)
            .constant("INDEX_WIDTH", indexer.width)
            .constant("TOKEN_WARPS", token_warps)
            .read("READY_INDEX_QUERIES", ready)
            .read("BLOCK_KEYS", indexer.block_keys)
            .write("SCORES", scores)
            .call([key_blocks, token_blocks, lowering.pass.sequence_starts()])?;
        score.traffic = Extent::per_span(2 * indexer.width, indexer.block);
        let select = kernel("select_blocks", "attention/select", select_threads)
            .registers(table.select_registers)
            .read("SCORES", scores)
            .selection_room(stride);
        let select = if first == 0 {
            select.write("SELECTED", selection.blocks)
        } else {
            select.update("SELECTED", selection.blocks)
        };
        let mut select = select.call([batch, 1, 1])?;
        select.traffic = Extent::per_span(4 * batch, indexer.block);
        calls.extend([score, select]);
    }
    Ok(calls)
}

/// The most positions that a token attends to.
fn most_keys(op: &Attention, queries: &Queries, context: u32) -> u32 {
    let selection = queries.selection.as_ref().zip(op.indexer.as_ref());
    selection.map_or(context, |(selection, indexer)| (selection.kept + 1) * indexer.block - 1)
}

/// The blocks that a token takes: each has up to 16 query heads that share a key head.
fn bands(op: &Attention, queries: &Queries) -> u32 {
    op.kv_heads * (queries.heads / op.kv_heads).div_ceil(16)
}

fn flash(op: &Attention, queries: &Queries, context: u32) -> Flash {
    Flash {
        head_width: op.head_width,
        key_heads: op.kv_heads,
        rows_per_token: queries.heads / op.kv_heads,
        most_keys: context,
        entry_bytes: op.entry_bytes() / op.kv_heads,
    }
}

/// An upper estimate for one token of a prefill chunk at the end of the context.
pub fn attending_seconds(op: &Attention, device: &Device, context: u32) -> f64 {
    op.queries.as_ref().map_or(0.0, |queries| match queries.selection {
        Some(_) => seconds_token_by_token(op, queries, device, context),
        None => flash(op, queries, context).seconds_per_token(device),
    })
}

fn seconds_token_by_token(op: &Attention, queries: &Queries, device: &Device, context: u32) -> f64 {
    let reads = f64::from(bands(op, queries)) * f64::from(most_keys(op, queries, context));
    let (flops, bytes) = (16 * 4 * op.head_width, 2 * op.format.row_bytes(op.head_width));
    watchdog::seconds(device, reads * f64::from(flops), reads * f64::from(bytes))
}

/// A prefill chunk's tokens before position `end`, which read every earlier one.
fn attend_causally(
    lowering: &Lowering,
    op: &Attention,
    queries: &Queries,
    ready: BufferId,
    source: Source,
    end: u32,
) -> Calls {
    let flash = flash(op, queries, end.min(lowering.pass.context));
    let (masked, mask_bytes) = source.list.map_or((0, 0), |_| (end, mask_bytes(lowering, op, queries, end)));
    let kernel = sizes(flash.kernel(lowering, "attend_causally", "attention/causal", queries.scale), op)
        .read("READY_QUERIES", ready)
        .read("CACHE", source.cache)
        .read("SELECTED", source.list)
        .constant("KEPT", queries.selection.as_ref().map_or(0, |selection| selection.kept))
        .constant("MASKED", masked)
        .shared("MASKS", mask_bytes)
        .read("QUERIES", queries.gated.then_some(queries.input))
        .write("OUTPUT", queries.output)
        .streams(Extent::per_span(op.entry_bytes(), 1));
    flash.launch(lowering, kernel)
}

/// The tokens from position `first` on, one at a time.
fn attend(
    lowering: &mut Lowering,
    op: &Attention,
    queries: &Queries,
    ready: BufferId,
    source: Source,
    first: u32,
) -> Calls {
    let kept = queries.selection.as_ref().map_or(0, |selection| selection.kept);
    let (most_keys, bands) = (most_keys(op, queries, lowering.pass.context), bands(op, queries));
    let table = lowering.tuning.table;
    let blocks_wanted = table.attend_blocks_per_sm * lowering.tuning.multiprocessors;
    let splits = match lowering.pass.prefill {
        true => 1,
        false => most_keys
            .div_ceil(TILE_KEYS)
            .min(blocks_wanted.div_ceil(bands * lowering.pass.capacity))
            .min(table.attend_most_splits),
    };
    let partial = (splits > 1)
        .then(|| lowering.scratch("partial heads", Extent::per_token(4 * queries.heads * splits * op.head_width)));
    let partial_sums =
        (splits > 1).then(|| lowering.scratch("partial sums", Extent::per_token(8 * queries.heads * splits)));
    let kernel = |name, file, threads, finishes: bool| {
        sizes(lowering.kernel(name, file, threads), op)
            .constant("KEPT", kept)
            .constant("SPLITS", splits)
            .read("QUERIES", (finishes && queries.gated).then_some(queries.input))
            .argument("OUTPUT", finishes.then_some(queries.output), if first > 0 { Mode::Update } else { Mode::Write })
    };
    let mut attend = kernel("attend", "attention/attend", 128, splits == 1)
        .float("SCALE", queries.scale)
        .constant("MASKED", first)
        .read("READY_QUERIES", ready)
        .constant("PAGES", source.pool.map_or(0, |(_, pages)| pages))
        .read("POOL", source.pool.map(|(pool, _)| pool))
        .read("CACHE", source.cache)
        .read("SELECTED", source.list)
        .write("PARTIAL", partial)
        .write("PARTIAL_SUMS", partial_sums)
        .shared("QUERIES", 16 * 64 * ((op.head_width / 32) | 1))
        .shared("BLOCKS", 4 * (kept + 1))
        .shared("SCORES", 2 * 16 * 4 * (TILE_KEYS + 16))
        .launch(lowering.blocks(1, 1), bands, splits)?;
    let position_bytes = op.entry_bytes();
    attend.traffic = if kept > 0 {
        Extent::per_token(most_keys.saturating_mul(position_bytes))
    } else {
        Extent::per_span(position_bytes, 1)
    };
    let mut calls = cut_by_tokens(
        attend,
        lowering,
        seconds_token_by_token(op, queries, lowering.pass.device, lowering.pass.context),
    );
    if splits > 1 {
        let warps = splits.div_ceil(16);
        let merge = kernel("attention_merge", "attention/merge", 32 * warps, true)
            .shared("SHARES", warps * 8 * 32)
            .read("PARTIAL", partial)
            .read("PARTIAL_SUMS", partial_sums);
        calls.push(merge.launch(queries.heads * op.head_width / 32, lowering.blocks(1, 1), 1)?);
    }
    Ok(calls)
}

/// On a slow card, one launch for all tokens could outlast a display's watchdog.
fn cut_by_tokens(attend: Call, lowering: &Lowering, seconds_per_token: f64) -> Vec<Call> {
    let capacity = lowering.pass.capacity;
    let batch = ((watchdog::CUT_SECONDS / seconds_per_token) as u32).clamp(1, capacity);
    let launch = |first: u32| {
        let mut call =
            Call { scalars: [first, 0, 0, 0], seconds: f64::from(batch) * seconds_per_token, ..attend.clone() };
        if batch < capacity {
            call.grid[0] = Count::fixed(batch.min(capacity - first));
        }
        let later_writes = call.accesses.iter_mut().filter(|access| first > 0 && access.mode == Mode::Write);
        later_writes.for_each(|access| access.mode = Mode::Update);
        call
    };
    (0..capacity).step_by(batch as usize).map(launch).collect()
}
