//! The token ids of an image's rows.
//!
//! In a prompt each row has an id past every vocabulary, which holds its tile's serial number and says whether it starts
//! the tile or one of its lines. So two prompts agree just as far as their text and their images do, which is what a
//! prefix cache needs, and rope positions follow from the ids alone.

use strata_plan::abi::IMAGE_ROW;

const STARTS_TILE: u32 = 1 << 30;
const STARTS_LINE: u32 = 1 << 29;
pub(crate) const SERIALS: u32 = STARTS_LINE;

pub fn is_image_row(token: u32) -> bool {
    token & IMAGE_ROW != 0
}

pub(crate) fn ids(serial: u32, columns: u32, count: u32) -> impl Iterator<Item = u32> {
    (0..count).map(move |index| match index {
        0 => IMAGE_ROW | STARTS_TILE | serial,
        _ if index % columns == 0 => IMAGE_ROW | STARTS_LINE | serial,
        _ => IMAGE_ROW | serial,
    })
}

/// One of a tile's embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageRow {
    pub serial: u32,
    pub index: u32,
}

/// Follows a sequence's tokens, and gives each its rope positions. See [`strata_plan::Vision::grid_positions`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Positions {
    /// Of the next token that is text.
    next: u32,
    /// The last image row's time, and its place in its tile.
    time: u32,
    line: u32,
    column: u32,
    index: u32,
}

impl Positions {
    /// The rope position of the next token, if that is text.
    pub fn next_time(&self) -> u32 {
        self.next
    }

    pub fn advance(&mut self, token: u32, grid_positions: bool) -> ([u32; 3], Option<ImageRow>) {
        let row = is_image_row(token).then(|| {
            *self = match token {
                _ if token & STARTS_TILE != 0 => Self { next: self.next, time: self.next, ..Self::default() },
                _ if token & STARTS_LINE != 0 => {
                    Self { line: self.line + 1, column: 0, index: self.index + 1, ..*self }
                }
                _ => Self { column: self.column + 1, index: self.index + 1, ..*self },
            };
            ImageRow { serial: token % SERIALS, index: self.index }
        });
        let rope = match row {
            Some(_) if grid_positions => [self.time, self.time + self.line, self.time + self.column],
            _ => [self.next; 3],
        };
        self.next = self.next.max(rope[1].max(rope[2]) + 1);
        (rope, row)
    }
}
