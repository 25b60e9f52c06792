use super::*;

const VOCABULARY: usize = 200;

/// Logits that fall by `slope` a rank, in a scrambled order of tokens.
fn row(slope: f32) -> Vec<f32> {
    (0..VOCABULARY).map(|token| 3.0 - slope * (token * 37 % VOCABULARY) as f32).collect()
}

fn ranked(row: &[f32]) -> Vec<usize> {
    let mut order: Vec<_> = (0..row.len()).collect();
    order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
    order
}

fn top_k(row: &[f32]) -> TopK {
    let order = ranked(row);
    TopK {
        tokens: std::array::from_fn(|rank| order[rank] as u32),
        logits: std::array::from_fn(|rank| row[order[rank]]),
        log_sum_exp: row.iter().map(|logit| logit.exp()).sum::<f32>().ln(),
        reserved: [0; 3],
    }
}

fn settings(temperature: f32, top_k: u32, top_p: f32, min_p: f32) -> Sampling {
    Sampling { temperature, top_k, top_p, min_p, seed: 11, ..Sampling::recommended(&SamplingDefaults::default()) }
}

/// The definition, step by step.
fn probabilities(row: &[f32], settings: &Sampling) -> Vec<f64> {
    let order = ranked(row);
    let mut weights: Vec<_> = order.iter().map(|&token| f64::from(row[token] / settings.temperature).exp()).collect();
    weights.truncate(if settings.top_k == 0 { usize::MAX } else { settings.top_k as usize });
    let total: f64 = weights.iter().sum();
    let enough = (1..weights.len()).find(|&n| weights[..n].iter().sum::<f64>() >= f64::from(settings.top_p) * total);
    weights.truncate(enough.unwrap_or(usize::MAX));
    let least = weights[0] * f64::from(settings.min_p);
    weights.retain(|&weight| weight >= least);
    let mut probabilities = vec![0.0; row.len()];
    for (&token, weight) in order.iter().zip(&weights) {
        probabilities[token] = weight / weights.iter().sum::<f64>();
    }
    probabilities
}

#[test]
fn draws_follow_the_distribution() {
    const DRAWS: u32 = 3000;
    let row = row(0.02);
    for settings in [
        settings(1.0, 0, 1.0, 0.0),
        settings(0.7, 20, 0.8, 0.0),
        settings(1.3, 0, 0.9, 0.0),
        settings(0.5, 0, 1.0, 0.3),
    ] {
        let expected = probabilities(&row, &settings);
        let mut sampler = Sampler { row: row.clone(), ..Sampler::new(settings.clone()) };
        let mut counts = [0.0; VOCABULARY];
        (0..DRAWS).for_each(|position| counts[sampler.draw_from_row(position, None).unwrap() as usize] += 1.0);
        let (mut chi_squared, mut freedom) = (0.0, -1.0f64);
        for (count, mean) in counts.iter().zip(expected.iter().map(|share| share * f64::from(DRAWS))) {
            assert!(mean > 0.0 || *count == 0.0, "{settings:?}");
            if mean > 0.0 {
                (chi_squared, freedom) = (chi_squared + (count - mean).powi(2) / mean, freedom + 1.0);
            }
        }
        assert!(chi_squared < freedom + 4.0 * (2.0 * freedom).sqrt(), "{chi_squared} for {freedom}: {settings:?}");
    }
}

#[test]
fn the_top_k_give_the_same_token_as_the_row_or_none() {
    let even = |token: u32| token.is_multiple_of(2);
    let penalised = |presence_penalty| Sampling { presence_penalty, ..settings(0.7, 20, 0.8, 0.0) };
    // Each with the share of draws for which the top k must be enough.
    let cases: [(_, _, Allowed, _); 11] = [
        (0.02, settings(0.0, 0, 1.0, 0.0), None, 1.0),
        (0.02, settings(1.0, 20, 0.95, 0.0), None, 1.0),
        (0.02, settings(1.0, 20, 0.95, 0.0), Some(&even), 1.0),
        (0.02, settings(1.0, 40, 1.0, 0.0), Some(&even), 0.0),
        (0.02, settings(1.0, 0, 1.0, 0.0), None, 0.6),
        (0.02, settings(1.0, 0, 0.9, 0.0), None, 0.0),
        (0.2, settings(1.0, 0, 0.9, 0.0), None, 1.0),
        (0.02, settings(0.5, 0, 1.0, 0.3), None, 1.0),
        (0.02, settings(0.8, 0, 0.9, 0.05), None, 0.0),
        (0.02, penalised(1.5), None, 0.1),
        (0.02, penalised(-1.5), None, 0.0),
    ];
    for (slope, settings, allowed, share) in cases {
        let mut sampler = Sampler { row: row(slope), ..Sampler::new(settings.clone()) };
        let (top_k, mut quick) = (top_k(&sampler.row), 0);
        for position in 0..200 {
            let token = sampler.draw_from_row(position, allowed).unwrap();
            if let Some(same) = sampler.draw_from_top_k(&top_k, position, allowed) {
                assert_eq!(same, token, "{settings:?}");
                quick += 1;
            }
            if settings.penalises() {
                *sampler.counts.entry(token).or_default() += 1;
            }
        }
        assert!(f64::from(quick) >= 200.0 * share, "{quick}: {settings:?}");
    }
}

#[test]
fn penalties_and_bias_move_logits_as_defined() {
    let penalties = Sampling {
        presence_penalty: 0.5,
        frequency_penalty: 0.25,
        repetition_penalty: 2.0,
        bias: [(2, 1.0)].into(),
        ..settings(1.0, 0, 1.0, 0.0)
    };
    let sampler = Sampler { counts: [(0, 2), (1, 1)].into(), ..Sampler::new(penalties) };
    let adjusted = [(0, 4.0), (1, -1.0), (2, 4.0), (3, 4.0)]
        .map(|(token, logit)| sampler.adjusted(Candidate { token, logit }).logit);
    assert_eq!(adjusted, [1.0, -2.75, 5.0, 4.0]);
}
