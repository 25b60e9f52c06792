//! The two kinds of NumPy file that scoring needs: token ids in, rows of logits out.

const MAGIC: &[u8] = b"\x93NUMPY";

/// Reads a vector of little-endian 32-bit or 64-bit integers.
pub fn integers(file: &[u8]) -> Result<Vec<i64>, String> {
    let (header, data) = split(file).ok_or("it is not a NumPy .npy file, or its header is cut short")?;
    let field = |key: &str, close| {
        let value = header.split_once(&format!("'{key}':"))?.1.trim_start().get(1..)?;
        Some(value.split_once(close)?.0)
    };
    let (kind, shape) = field("descr", '\'').zip(field("shape", ')')).ok_or("its header gives no type or no shape")?;
    let count: usize = shape
        .trim()
        .trim_end_matches(',')
        .parse()
        .map_err(|_| format!("its shape is ({shape}), and token ids have one dimension"))?;
    let (width, decode): (usize, fn(&[u8]) -> i64) = match kind {
        "<i4" => (4, |bytes| bytemuck::pod_read_unaligned::<i32>(bytes).into()),
        "<u4" => (4, |bytes| bytemuck::pod_read_unaligned::<u32>(bytes).into()),
        "<i8" => (8, bytemuck::pod_read_unaligned),
        _ => return Err(format!("its type is {kind}; save the token ids as int32")),
    };
    if count.checked_mul(width) != Some(data.len()) {
        return Err(format!("its header promises {count} values of {width} bytes, and {} bytes follow", data.len()));
    }
    Ok(data.chunks_exact(width).map(decode).collect())
}

fn split(file: &[u8]) -> Option<(&str, &[u8])> {
    let (length, rest) = match file.strip_prefix(MAGIC)? {
        [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return None,
    };
    let (header, data) = rest.split_at_checked(length as usize)?;
    Some((str::from_utf8(header).ok()?, data))
}

/// What comes before the values of an f32 matrix.
pub fn matrix_header(rows: usize, columns: usize) -> Vec<u8> {
    header(&format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}"))
}

fn header(fields: &str) -> Vec<u8> {
    let before = MAGIC.len() + 4;
    let length = (before + fields.len() + 1).next_multiple_of(64) - before;
    let padded = format!("{fields:<0$}\n", length - 1);
    [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), padded.as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(kind: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        [&header(&format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': ({shape}), }}")), data].concat()
    }

    #[test]
    fn headers_are_the_ones_that_numpy_writes() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/qwen4exp-tiny-mixed.expected");
        let tokens = std::fs::read(format!("{folder}/tokens.npy")).unwrap();
        let count = integers(&tokens).unwrap().len();
        assert_eq!(file("<i4", &format!("{count},"), &tokens[128..]), tokens);
        assert_eq!(matrix_header(3, 5), file("<f4", "3, 5", &[]));
    }

    #[test]
    fn other_types_shapes_and_lengths_are_refused() {
        assert_eq!(integers(&file("<i8", "1,", &(-7i64).to_le_bytes())), Ok(vec![-7]));
        let whole = file("<i4", "2,", &[1, 0, 0, 0, 2, 0, 0, 0]);
        assert_eq!(integers(&whole), Ok(vec![1, 2]));
        assert!((0..whole.len()).all(|length| integers(&whole[..length]).is_err()));
        assert!(integers(&file("<f4", "1,", &[0; 4])).unwrap_err().contains("<f4"));
        assert!(integers(&file("<i4", "1, 1", &[0; 4])).unwrap_err().contains("one dimension"));
        assert!(integers(&file("<i4", &format!("{},", usize::MAX), &[])).unwrap_err().contains("promises"));
    }
}
