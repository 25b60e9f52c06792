//! Operations that carry state from one run to the next.

use super::*;
use strata_plan::op::*;

/// Each run's first position, its tokens, and how many of them are kept. The others are fed as rubbish.
const RUNS: [(usize, usize, usize); 8] =
    [(0, 2, 1), (1, 8, 8), (9, 8, 0), (9, 21, 21), (30, 1, 1), (31, 8, 3), (34, 9, 9), (43, 7, 7)];
const POSITIONS: usize = 50;

/// Feeds each input its rows, run by run, and compares the kept tokens' rows of the output.
fn follow(
    bench: &Bench,
    op: &Op,
    inputs: &[(BufferId, &[f32])],
    output: impl Fn(&Bench) -> Vec<f32>,
    expected: &[f32],
    tolerance: f32,
) {
    let width = expected.len() / POSITIONS;
    for mut cpu in cpus(op, 21, POSITIONS, Precision::Float) {
        let mut bench = bench.clone();
        for (first, tokens, kept) in RUNS {
            for &(buffer, data) in inputs {
                let width = data.len() / POSITIONS;
                let rows = [&data[first * width..][..kept * width], &bench.values((tokens - kept) * width)].concat();
                bench.set(buffer, &rows);
            }
            bench.run(&mut cpu, op, first, tokens, tokens > 8).unwrap();
            if kept > 0 {
                assert_close(
                    &output(&bench)[..kept * width],
                    &expected[first * width..][..kept * width],
                    tolerance,
                    &cpu,
                    first,
                );
            }
        }
    }
}

/// The silu of the convolution over time of `[positions][channels]`.
fn convolved(rows: &[f32], weights: &[f32], taps: usize, dilation: usize) -> Vec<f32> {
    let channels = weights.len() / taps;
    let value = |index: usize| {
        let earlier =
            |tap: usize| index.checked_sub((taps - 1 - tap) * dilation * channels).map_or(0.0, |index| rows[index]);
        let sum: f32 = (0..taps).map(|tap| weights[index % channels * taps + tap] * earlier(tap)).sum();
        sum * sigmoid(sum)
    };
    (0..rows.len()).map(value).collect()
}

#[test]
fn the_delta_rule_survives_taking_tokens_back() {
    let (mut bench, width, heads, channels) = (Bench::default(), 44, 4, 8 * 44);
    let data = [channels, heads * width, heads, heads].map(|size| bench.values(POSITIONS * size));
    let inputs = data.each_ref().map(|data| (bench.add(data), &data[..]));
    let (weights, bias, norm_weight, rates) =
        (bench.values(3 * channels), bench.values(heads), bench.values(width), [-0.01, -0.1, -1.0, -9.0f32]);
    let (output, pending) = (bench.zeros(21 * heads * width / 2), bench.zeros(heads * (4 + 8 * (2 * width + 4))));
    let op = Op::DeltaNet(DeltaNet {
        key_heads: 2,
        value_heads: 4,
        head_width: 44,
        taps: 3,
        epsilon: 1e-6,
        gate_activation: Activation::Sigmoid,
        qkv: inputs[0].0,
        gate: inputs[1].0,
        alpha: inputs[2].0,
        beta: inputs[3].0,
        convolution: bench.add(&weights),
        decay_rate: bench.add(&rates),
        decay_bias: bench.add(&bias),
        norm_weight: bench.add(&norm_weight),
        ring: bench.zeros(10 * channels),
        state: bench.zeros(heads * width * width),
        pending,
        output,
    });

    let (mut states, mut expected) = (vec![vec![vec![0.0; width]; width]; heads], Vec::new());
    for (position, qkv) in convolved(&data[0], &weights, 3, 1).chunks(channels).enumerate() {
        let part = |index: usize| &qkv[index * width..][..width];
        let unit = |head: &[f32]| scaled(head, 1.0 / (dot(head, head) + 1e-6).sqrt());
        for (head, state) in states.iter_mut().enumerate() {
            let (query, key, index) = (unit(part(head % 2)), unit(part(2 + head % 2)), position * heads + head);
            let decay = (rates[head] * (data[2][index] + bias[head]).exp().ln_1p()).exp();
            for (row, value) in state.iter_mut().zip(part(4 + head)) {
                *row = scaled(row, decay);
                let error = sigmoid(data[3][index]) * (value - dot(row, &key));
                vector::add_scaled(row, error, &key);
            }
            let read = rms(&scaled(&product(state, &query), 1.0 / 44f32.sqrt()), &norm_weight);
            expected.extend(read.iter().zip(&data[1][index * width..]).map(|(value, &gate)| value * sigmoid(gate)));
        }
    }
    follow(&bench, &op, &inputs, |bench| bench.halves(output), &expected, 5e-4);

    bench.set(pending, &[0u32, 9]);
    let mut cpu = cpus(&op, 1, 1, Precision::Float).next().unwrap();
    assert_eq!(bench.run(&mut cpu, &op, 9, 1, false), Err(Fault::Index { buffer: pending, index: 9, limit: 9 }));
}

#[test]
fn the_ngram_convolution_survives_taking_tokens_back() {
    let (mut bench, width) = (Bench::default(), 1100);
    let data = [2 * width, 2 * width, width].map(|size| bench.values(POSITIONS * size));
    let inputs = data.each_ref().map(|data| (bench.add(data), &data[..]));
    let [key_norm, query_norm, convolution_norm, convolution] = [2, 2, 2, 8].map(|size| bench.random(size * width));
    let residual = Residual { buffer: inputs[0].0, streams: 2, width: 1100 };
    let (keys, value, ring) = (inputs[1].0, inputs[2].0, bench.zeros(17 * 2 * width));
    let op = NgramAdd {
        residual,
        epsilon: 1e-6,
        keys,
        value,
        key_norm,
        query_norm,
        convolution_norm,
        convolution,
        taps: 4,
        dilation: 3,
        ring,
    };

    let (mut expected, mut normalised) = (data[0].clone(), Vec::new());
    for (index, (x, key)) in expected.chunks_mut(width).zip(data[1].chunks(width)).enumerate() {
        let norm_weight = |id| &bench.get::<f32>(id)[index % 2 * width..];
        let score = dot(&rms(key, norm_weight(key_norm)), &rms(x, norm_weight(query_norm))) / 1100f32.sqrt();
        let value = scaled(&data[2][index / 2 * width..][..width], sigmoid(score.signum() * score.abs().sqrt()));
        vector::add_scaled(x, 1.0, &value);
        normalised.extend(rms(&value, norm_weight(convolution_norm)));
    }
    vector::add_scaled(&mut expected, 1.0, &convolved(&normalised, bench.get(convolution), 4, 3));
    follow(&bench, &Op::NgramAdd(op), &inputs, |bench| bench.get(residual.buffer).to_vec(), &expected, 2e-6);
}

#[test]
fn ngrams_stop_at_a_boundary() {
    let (mut bench, rows) = (Bench::default(), (0..2000).map(|row| row as f32).collect::<Vec<_>>());
    let (history, output) = (bench.add(&[5u32, 6, 9, 7, 8, 4]), bench.zeros(6));
    let mut op = NgramGather {
        history,
        table: bench.add(&rows),
        format: WeightType::F32,
        rows: 2000,
        row_width: 1,
        table_scale: Some(bench.add(&[-1f32])),
        boundary: 9,
        multipliers: vec![1, 16, 256],
        heads: vec![NgramHead { order: 2, offset: 1000, size: 1000 }, NgramHead { order: 3, offset: 0, size: 997 }],
        output,
    };
    let cpu = &mut Cpu::new(1, InstructionSet::best(), Precision::Fast, 0).unwrap();
    bench.run(cpu, &Op::NgramGather(op.clone()), 0, 6, false).unwrap();
    let hashes = [0x995, 0x956, 0x569, 0x997, 0x978, 0x784];
    let expected: Vec<f32> =
        hashes.iter().flat_map(|hash| [1000 + hash % 256, hash % 997]).map(|row| -row as f32).collect();
    assert_eq!(bench.halves(output), expected);
    let asked_for: Vec<_> = crate::table_rows(&op, 64, &[5, 6, 9, 7, 8, 4], 2..6).collect();
    let read = expected[4..].iter().map(|row| 64 + 4 * -row as usize).map(|start| start..start + 4);
    assert_eq!(asked_for, read.collect::<Vec<_>>());

    op.heads[0].offset += 1;
    let fault = Fault::Invalid("a head reads 1000 rows from row 1001, and the table has 2000".into());
    assert_eq!(bench.run(cpu, &Op::NgramGather(op), 0, 6, false), Err(fault));
}
