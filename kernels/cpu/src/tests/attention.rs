use super::*;
use strata_plan::op::*;

const POSITIONS: usize = 700;
/// Each run's first position and tokens. Decode steps are rolled back in part.
const RUNS: [(usize, usize); 8] = [(0, 1), (1, 70), (71, 8), (74, 3), (75, 616), (691, 1), (692, 8), (694, 2)];

fn rotated(rope: &Rope, mut head: Vec<f32>, position: usize) -> Vec<f32> {
    let pairs = rope.pairs.len();
    for i in 0..pairs {
        let (a, b) = if rope.interleaved { (2 * i, 2 * i + 1) } else { (i, i + pairs) };
        let (sine, cosine) = (position as f64 * 1e4f64.powf(-(i as f64) / pairs as f64)).sin_cos();
        let (sine, cosine) = (1.1 * sine as f32, 1.1 * cosine as f32);
        (head[a], head[b]) = (head[a] * cosine - head[b] * sine, head[a] * sine + head[b] * cosine);
    }
    head
}

fn rounded(values: Vec<f32>) -> Vec<f32> {
    values.into_iter().map(|value| f16::from_f32(value).to_f32()).collect()
}

/// Two key heads. If `kept` is given, three indexer heads select that many blocks of three.
fn compare(heads: usize, width: usize, format: KvFormat, kept: Option<usize>, tolerance: f32) {
    let (mut bench, rope) = (Bench::default(), Rope { magnitude: 1.1, ..Rope::new(12, 1e4, kept.is_none()) });
    let sizes = [2 * width, 2 * width, heads * 2 * width, 20, 3 * 20];
    let (data, inputs) =
        (sizes.map(|size| bench.values(POSITIONS * size)), sizes.map(|size| bench.zeros(POSITIONS * size)));
    let (norm_weight, output, blocks) =
        (bench.random(width), bench.zeros(POSITIONS * heads * width / 2), bench.zeros(POSITIONS * 200));
    let (ring, block_keys) = (bench.zeros(10 * 20), bench.zeros(POSITIONS * 10));
    let indexer = kept.map(|_| Indexer {
        width: 20,
        block: 3,
        raw_keys: inputs[3],
        norm_weight,
        ring,
        rope_ring: None,
        block_keys,
    });
    let selection = kept.map(|kept| Selection { heads: 3, kept: kept as u32, queries: inputs[4], norm_weight, blocks });
    let op = Op::Attention(Attention {
        kv_heads: 2,
        head_width: width as u32,
        epsilon: 1e-6,
        rope: rope.clone(),
        keys: inputs[0],
        values: inputs[1],
        key_norm: Some(norm_weight),
        cache: bench.zeros(POSITIONS * format.row_bytes(width as u32) as usize),
        format,
        indexer,
        queries: Some(Queries {
            heads: heads as u32,
            input: inputs[2],
            gated: true,
            norm_weight: None,
            scale: 0.7,
            selection,
            output,
        }),
        paging: None,
    });

    let norm_weight = bench.get::<f32>(norm_weight).to_vec();
    let head = |input: usize, index: usize| &data[input][index * width..][..width];
    let keys: Rows =
        (0..2 * POSITIONS).map(|index| rotated(&rope, rms(head(0, index), &norm_weight), index / 2)).collect();
    let block_keys = data[3].chunks_exact(60).enumerate().map(|(block, raw)| {
        let mean: Vec<f32> = (0..20).map(|i| (raw[i] + raw[20 + i] + raw[40 + i]) / 3.0).collect();
        rounded(rotated(&rope, rms(&mean, &norm_weight), 3 * block))
    });
    let block_keys: Rows = block_keys.collect();
    let best_blocks = |position: usize, kept: usize| {
        let queries = data[4][position * 60..][..60].chunks(20);
        let queries: Rows = queries.map(|query| rounded(rotated(&rope, rms(query, &norm_weight), position))).collect();
        let score = |key: &Vec<f32>| product(&queries, key).iter().map(|product| product.max(0.0)).sum();
        let mut best = largest(&block_keys[..(position + 1) / 3].iter().map(score).collect::<Vec<f32>>(), kept);
        best.sort();
        best
    };
    let attended = |position: usize, index: usize| {
        let positions: Vec<usize> = match kept {
            Some(kept) => {
                let blocks = best_blocks(position, kept).into_iter().flat_map(|block| 3 * block..3 * block + 3);
                blocks.chain((position + 1) / 3 * 3..=position).collect()
            }
            None => (0..=position).collect(),
        };
        let query = rotated(&rope, head(2, 2 * (position * heads + index)).to_vec(), position);
        let (mut sum, mut total) = (vec![0.0; width], 0.0);
        for row in positions.into_iter().map(|position| 2 * position + index / (heads / 2)) {
            let weight = (0.7 * dot(&query, &keys[row])).exp();
            vector::add_scaled(&mut sum, weight, head(1, row));
            total += weight;
        }
        let gates = head(2, 2 * (position * heads + index) + 1);
        sum.iter().zip(gates).map(|(sum, &gate)| sum / total * sigmoid(gate)).collect::<Vec<_>>()
    };

    for mut cpu in cpus(&op, 616, POSITIONS, Precision::Float) {
        let (mut bench, mut lone_bench) = (bench.clone(), bench.clone());
        let workspace = workspace_bytes(&op, 616, POSITIONS as u32);
        let mut lone_cpu = Cpu::new(1, cpu.arithmetic.set.get(), Precision::Float, workspace).unwrap();
        for (first, tokens) in RUNS {
            for (bench, cpu) in [(&mut bench, &mut cpu), (&mut lone_bench, &mut lone_cpu)] {
                (0..5).for_each(|i| bench.set(inputs[i], &data[i][first * sizes[i]..][..tokens * sizes[i]]));
                bench.run(cpu, &op, first, tokens, tokens > 8).unwrap();
            }
            let found = bench.halves(output);
            assert!(found == lone_bench.halves(output), "the number of threads matters from position {first}");
            for token in (0..tokens).filter(|&token| token < 8 || token % 23 == 0 || token + 1 == tokens) {
                if let Some(kept) = kept {
                    let mut expected: Vec<u32> =
                        best_blocks(first + token, kept).iter().map(|&block| block as u32).collect();
                    expected.resize(kept, u32::MAX);
                    assert_eq!(
                        bench.get::<u32>(blocks)[token * kept..][..kept],
                        expected,
                        "position {}",
                        first + token
                    );
                }
                let expected: Vec<f32> = (0..heads).flat_map(|index| attended(first + token, index)).collect();
                assert_close(
                    &found[token * heads * width..][..heads * width],
                    &expected,
                    tolerance,
                    &cpu,
                    first + token,
                );
            }
        }
    }
}

#[test]
fn dense_attention() {
    compare(6, 42, KvFormat::F16, None, 1e-3);
}

/// Short windows have few enough queries to be taken in pairs, with one left over.
#[test]
fn dense_attention_with_few_heads() {
    compare(6, 64, KvFormat::F16, None, 1e-3);
}

#[test]
fn dense_attention_over_bytes() {
    compare(2, 96, KvFormat::Int8, None, 2.5e-2);
}

#[test]
fn attention_over_a_few_selected_blocks() {
    compare(38, 24, KvFormat::F16, Some(7), 1e-3);
}

/// So many that blocks with a score of zero tie at the cut, and that a single token's positions are split.
#[test]
fn attention_over_most_blocks() {
    compare(4, 32, KvFormat::F16, Some(200), 1e-3);
}
