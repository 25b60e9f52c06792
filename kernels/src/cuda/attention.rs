//! Attention: filling the caches, selecting blocks, and attending.

use super::kernel::Kernel;
use super::lowering::Lowering;
use super::paging::{self, Source};
use super::{Call, Calls, Unsupported, require_at_most, require_multiple};
use strata_plan::op::{Attention, Indexer, KvFormat, Queries, Rope, Selection};
use strata_plan::{BufferId, Extent};

/// A chunk scores its tokens in batches that fit in this, so that scratch does not grow with chunk times context.
const SCORE_BYTES: u32 = 128 << 20;
const TILE_KEYS: u32 = 64;

pub fn lower(lowering: &mut Lowering, op: &Attention) -> Calls {
    require_multiple("the attention head width", op.head_width, 32)?;
    require_at_most("the attention head width", op.head_width, 256)?;
    require_multiple("the rotated width", op.rope.width, 2)?;
    if let Some(indexer) = &op.indexer {
        require_multiple("the indexer's width", indexer.width, 32)?;
        require_at_most("the rotated width", op.rope.width, indexer.width)?;
    }
    paging::declare(lowering, op);
    let Some(queries) = &op.queries else { return Ok(vec![prepare(lowering, op, None, None)?]) };
    let ready = lowering.scratch("queries", Extent::per_token(2 * queries.heads * op.head_width));
    let indexed = queries.selection.as_ref().zip(op.indexer.as_ref()).map(|(selection, indexer)| {
        (
            selection,
            indexer,
            lowering.scratch("indexer queries", Extent::per_token(2 * selection.heads * indexer.width)),
        )
    });
    let mut calls = vec![prepare(lowering, op, Some(ready), indexed.map(|(.., ready)| ready))?];
    if let Some((selection, indexer, ready)) = indexed {
        calls.extend(select(lowering, selection, indexer, ready)?);
    }
    let source = paging::bring(lowering, op, &mut calls)?;
    calls.extend(attend(lowering, op, queries, ready, source)?);
    Ok(calls)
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

fn turns_per_position(rope: Rope) -> String {
    let turns =
        |pair: u32| f64::from(rope.base).powf(-2.0 * f64::from(pair) / f64::from(rope.width)) / std::f64::consts::TAU;
    // Twelve digits are ample, and hide the last bits, in which maths libraries differ.
    (0..rope.width / 2).map(|pair| format!("{:.12e},", turns(pair))).collect()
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
    let spread_width = op.format.spread_width(op.head_width);
    sizes(lowering.kernel("attention_prepare", "attention/prepare", 128), op)
        .constant("INDEX_HEADS", index_heads)
        .constant("INDEX_WIDTH", indexer.map_or(op.head_width, |indexer| indexer.width))
        .float("EPSILON", op.epsilon)
        .constant("ROPE_WIDTH", op.rope.width)
        .constant("ROPE_NEIGHBOURS", op.rope.neighbours)
        .line(format_args!("DEVICE_TABLE double TURNS_PER_POSITION[] = {{{}}};", turns_per_position(op.rope)))
        .read("ROPE_FACTORS", op.rope.factors)
        .read("KEYS", op.keys)
        .read("VALUES", op.values)
        .read("KEY_GAIN", op.key_gain)
        .constant("SPREAD_WIDTH", spread_width)
        .float("SPREAD_SCALE", (spread_width as f32).sqrt().recip())
        .update("CACHE", op.cache)
        .update("STAGED", op.paging.and_then(|paging| paging.staged))
        .update("DIRECTORY", op.paging.map(|paging| paging.directory))
        .read("QUERIES", queries.map(|queries| queries.input))
        .read("QUERY_GAIN", queries.and_then(|queries| queries.gain))
        .write("READY_QUERIES", ready)
        .read("RAW_KEYS", indexer.map(|indexer| indexer.raw_keys))
        .read("INDEX_KEY_GAIN", indexer.map(|indexer| indexer.gain))
        .update("RECENT", indexer.map(|indexer| indexer.recent))
        .update("BLOCK_KEYS", indexer.map(|indexer| indexer.block_keys))
        .read("INDEX_QUERIES", selection.map(|selection| selection.queries))
        .read("INDEX_QUERY_GAIN", selection.map(|selection| selection.gain))
        .write("READY_INDEX_QUERIES", index_ready)
        .shared("PARTNERS_AT", 4 * 4 * op.rope.width.next_multiple_of(32))
        .shared("ROWS_AT", 4 * op.format.row_bytes(op.head_width))
        .launch(jobs.div_ceil(4), lowering.blocks(1, 1), 1)
}

fn select(lowering: &mut Lowering, selection: &Selection, indexer: &Indexer, ready: BufferId) -> Calls {
    let (chunk, capacity) = (lowering.pass.chunk, lowering.pass.capacity);
    let stride = (lowering.pass.context / indexer.block).max(1).next_multiple_of(16);
    let batch = (SCORE_BYTES / 4 / stride / 64 * 64).max(64).min(capacity);
    let scores = lowering.scratch("block scores", Extent::fixed(4 * u64::from(batch) * u64::from(stride)));
    let (token_warps, select_threads) = if chunk { (8, 512) } else { (1, 1024) };
    let token_blocks = batch.div_ceil(8 * token_warps);
    let key_blocks =
        (lowering.tuning.multiprocessors * if chunk { 4 } else { 1 }).div_ceil(token_blocks).min(stride.div_ceil(128));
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
            .call([key_blocks, token_blocks, 1])?;
        score.traffic = Extent::per_span(2 * indexer.width, indexer.block);
        let select = kernel("select_blocks", "attention/select", select_threads)
            .registers(64)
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

fn attend(lowering: &mut Lowering, op: &Attention, queries: &Queries, ready: BufferId, source: Source) -> Calls {
    require_multiple("the number of query heads", queries.heads, op.kv_heads)?;
    let kept = queries.selection.as_ref().map_or(0, |selection| selection.kept);
    let most_keys = op.indexer.as_ref().map_or(lowering.pass.context, |indexer| (kept + 1) * indexer.block - 1);
    let bands = op.kv_heads * (queries.heads / op.kv_heads).div_ceil(16);
    let splits = match lowering.pass.chunk {
        true => 1,
        false => most_keys
            .div_ceil(TILE_KEYS)
            .min((2 * lowering.tuning.multiprocessors).div_ceil(bands * lowering.pass.capacity))
            .min(64),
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
            .write("OUTPUT", finishes.then_some(queries.output))
    };
    let mut attend = kernel("attend", "attention/attend", 128, splits == 1)
        .float("SCALE", queries.scale)
        .read("READY_QUERIES", ready)
        .constant("PAGES", source.pool.map_or(0, |(_, pages)| pages))
        .read("POOL", source.pool.map(|(pool, _)| pool))
        .read("CACHE", source.cache)
        .read("SELECTED", source.list)
        .write("PARTIAL", partial)
        .write("PARTIAL_SUMS", partial_sums)
        .shared("QUERIES_AT", 16 * 64 * ((op.head_width / 32) | 1))
        .shared("BLOCKS_AT", 4 * (kept + 1))
        .shared("SCORES_AT", 2 * 16 * 4 * (TILE_KEYS + 16))
        .launch(lowering.blocks(1, 1), bands, splits)?;
    let position_bytes = op.record_bytes();
    attend.traffic = if kept > 0 {
        Extent::per_token(most_keys.saturating_mul(position_bytes))
    } else {
        Extent::per_span(position_bytes, 1)
    };
    let mut calls = vec![attend];
    if splits > 1 {
        let merge = kernel("attention_merge", "attention/merge", 64, true)
            .read("PARTIAL", partial)
            .read("PARTIAL_SUMS", partial_sums);
        calls.push(merge.launch(queries.heads * op.head_width / 32, lowering.blocks(1, 1), 1)?);
    }
    Ok(calls)
}
