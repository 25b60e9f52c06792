use crate::decode::decode;
use crate::*;
use std::fs;
use strata_plan::{BufferId, Resizing, Vision, VisionPorts};

const FIXTURES: &str = "../../tests/fixtures/vision";

fn reader(resizing: Resizing) -> ImageReader {
    let ports = VisionPorts { pixels: BufferId(0), encoded: BufferId(1), embeddings: BufferId(2) };
    let (mean, deviation) = ([0.5; 3], [0.5; 3]);
    ImageReader::new(&Vision {
        token: 0,
        resizing,
        patch: 16,
        merge: 2,
        mean,
        deviation,
        grid_positions: true,
        width: 32,
        ports,
    })
}

fn by_area(least: u32) -> ImageReader {
    reader(Resizing::Area { least, most: 1024 })
}

fn file(name: &str) -> Vec<u8> {
    fs::read(format!("{FIXTURES}/{name}")).unwrap()
}

fn kinds() -> impl Iterator<Item = (String, Vec<u8>)> {
    let names = fs::read_dir(format!("{FIXTURES}/kinds"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.map(|name| (name.clone(), file(&format!("kinds/{name}"))))
}

/// Black, with its data only if it is `whole`.
fn png_of(width: u32, height: u32, whole: bool) -> Vec<u8> {
    let mut file = Vec::new();
    let mut writer = png::Encoder::new(&mut file, width, height).write_header().unwrap();
    if whole {
        writer.write_image_data(&vec![0; (width * height) as usize]).unwrap();
    }
    drop(writer);
    file
}

#[test]
fn resizing_is_within_three_levels_of_transformers() {
    for (name, resized) in [
        ("wide.png", "wide.png"),
        ("tall.png", "qwen4exp-vision.expected/tall.resized.png"),
        ("small.png", "qwen4exp-vision.expected/small.resized.png"),
    ] {
        let (image, wanted) = (by_area(64).read(&file(name)).unwrap(), decode(&file(resized)).unwrap().pixels);
        let found = &image.tiles[0].pixels;
        assert_eq!((found.width, found.height), (wanted.width, wanted.height), "{name}");
        let worst = found.rgb.iter().zip(&wanted.rgb).map(|(one, other)| one.abs_diff(*other)).max();
        assert!(worst <= Some(3), "{name} differs by {worst:?}");
    }
}

/// Pillow wrote them all from one scene of 96 by 64 pixels. An animation's second frame is black.
#[test]
fn every_kind_of_file_gives_the_same_upright_scene() {
    assert_eq!(kinds().count(), 20);
    for (name, file) in kinds() {
        let pixels = by_area(1).read(&file).unwrap().tiles[0].pixels.clone();
        assert_eq!((pixels.width, pixels.height), (96, 64), "{name}");
        let error = |(index, &found): (usize, &u8)| {
            let (x, y) = ((index / 3 % 96) as f64, (index / 3 / 96) as f64);
            let value =
                [2.0 * x + 20.0, 3.0 * y + 30.0, 200.0 - x - y][if name.starts_with("grey") { 0 } else { index % 3 }];
            let alpha = if name.contains("alpha") { 1.0 - 2.0 * x / 255.0 } else { 1.0 };
            (f64::from(found) - (alpha * value + (1.0 - alpha) * 255.0)).abs()
        };
        let mean = pixels.rgb.iter().enumerate().map(error).sum::<f64>() / pixels.rgb.len() as f64;
        assert!(mean < 3.0, "{name} differs by {mean}");
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_as_damaged() {
    for (name, file) in kinds().filter(|(name, _)| !name.contains("animated")) {
        for length in [14, file.len() / 3, file.len() * 3 / 4] {
            let error = decode(&file[..length]).err().unwrap_or_else(|| panic!("{length} bytes of {name} were taken"));
            assert!(matches!(error, Error::Damaged { .. }), "{name}: {error}");
        }
    }
}

#[test]
fn other_formats_and_sizes_past_the_limits_are_refused_by_their_headers() {
    for (file, words) in [
        (Vec::new(), "is empty"),
        (b"\0\0\0\x18ftypheic".into(), "a HEIC file; send PNG"),
        (b"<svg/>".into(), "SVG"),
        (png_of(9000, 8000, false), "9000 by 8000 pixels, and the most for its kind is 64 million"),
        (png_of(1, 70_000, false), "65536 a side"),
        (b"GIF89a\xff\xff\xff\xff\x80\0\0\0\0\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;".into(), "65535 by 65535"),
        (vec![0; MAX_FILE_BYTES + 1], "more than 32 MiB"),
    ] {
        let error = decode(&file).err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_sliver_stays_within_the_most_tokens() {
    let image = reader(Resizing::Area { least: 64, most: 100 }).read(&png_of(3, 20_000, true)).unwrap();
    assert_eq!((image.tiles[0].columns, image.tiles[0].lines), (1, 100));
}

#[test]
fn only_the_same_pixels_get_the_same_tokens() {
    let reader = by_area(1);
    let tokens =
        |name: &str| reader.read(&file(&format!("kinds/{name}"))).unwrap().tiles[0].tokens().collect::<Vec<_>>();
    let (first, other) = (tokens("colour.png"), tokens("colour.jpg"));
    assert!(first.iter().all(|token| is_image_row(*token) && !other.contains(token)));
    assert_eq!([tokens("colour.png"), tokens("colour-exif-5.png")], [first.clone(), first]);
}

#[test]
fn tiles_are_marked_line_by_line_and_the_overview_comes_last() {
    let image = reader(Resizing::Tiles { side: 32, longest: 64 }).read(&file("kinds/colour.png")).unwrap();
    let wanted = "F<row_1_col_1>IF<row_1_col_2>I\nF<row_2_col_1>IF<row_2_col_2>I\n\nF<global-img>IF";
    assert_eq!((image.tiles.len(), image.markup("I")), (5, wanted.replace('F', "<fake_token_around_image>")));
}
