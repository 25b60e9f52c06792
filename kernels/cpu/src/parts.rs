//! Ways to cut arrays into disjoint parts, one for each task of the pool.

use std::marker::PhantomData;
use std::ops::Range;

pub(super) trait Parts: Sync {
    type Part;

    fn count(&self) -> usize;

    /// # Safety
    /// No index may be asked for twice.
    unsafe fn part(&self, index: usize) -> Self::Part;
}

/// A mutable slice that several threads hold parts of.
struct Shared<'a, T> {
    start: *mut T,
    length: usize,
    lifetime: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the elements only through disjoint parts.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), lifetime: PhantomData }
    }

    /// # Safety
    /// Nothing else may refer to the range while the result lives.
    unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range lies within the slice, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// Runs of equal length. The last may be shorter, and any beyond it are empty.
pub(super) struct Runs<'a, T> {
    elements: Shared<'a, T>,
    length: usize,
}

pub(super) fn runs<T>(elements: &mut [T], length: usize) -> Runs<'_, T> {
    Runs { elements: Shared::new(elements), length: length.max(1) }
}

impl<'a, T: Send> Parts for Runs<'a, T> {
    type Part = &'a mut [T];

    fn count(&self) -> usize {
        self.elements.length.div_ceil(self.length)
    }

    unsafe fn part(&self, index: usize) -> Self::Part {
        let start = |index: usize| (index * self.length).min(self.elements.length);
        // SAFETY: runs are disjoint, and each is asked for once.
        unsafe { self.elements.slice(start(index)..start(index + 1)) }
    }
}

/// How a grid's rows are cut.
#[derive(Clone, Copy)]
pub(super) enum Bands<'a> {
    Height(usize),
    /// Band `i` runs from entry `i` to the next.
    Bounds(&'a [u32]),
}

/// A row-major array cut into bands of rows and strips of columns. A band's cells are consecutive.
pub(super) struct Grid<'a, T> {
    elements: Shared<'a, T>,
    width: usize,
    bands: Bands<'a>,
    strip: usize,
}

pub(super) fn grid<'a, T>(elements: &'a mut [T], width: usize, bands: Bands<'a>, strip: usize) -> Grid<'a, T> {
    assert!(match bands {
        Bands::Height(height) => height > 0,
        Bands::Bounds(bounds) => bounds.is_sorted(),
    });
    Grid { elements: Shared::new(elements), width, bands, strip }
}

pub(super) struct Cell<'a, T> {
    elements: Shared<'a, T>,
    width: usize,
    band: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl<T> Cell<'_, T> {
    pub fn band(&self) -> usize {
        self.band
    }

    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The cell's columns of one of its rows, which is counted from the top of the grid.
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        // SAFETY: these elements belong to this cell alone, and it is borrowed for as long as they are.
        unsafe { self.elements.slice(row * self.width + self.columns.start..row * self.width + self.columns.end) }
    }
}

impl<'a, T: Send> Parts for Grid<'a, T> {
    type Part = Cell<'a, T>;

    fn count(&self) -> usize {
        let bands = match self.bands {
            Bands::Height(height) => (self.elements.length / self.width).div_ceil(height),
            Bands::Bounds(bounds) => bounds.len().saturating_sub(1),
        };
        bands * self.width.div_ceil(self.strip)
    }

    unsafe fn part(&self, index: usize) -> Self::Part {
        let strips = self.width.div_ceil(self.strip);
        let (band, first) = (index / strips, index % strips * self.strip);
        let rows = match self.bands {
            Bands::Height(height) => band * height..((band + 1) * height).min(self.elements.length / self.width),
            Bands::Bounds(bounds) => bounds[band] as usize..bounds[band + 1] as usize,
        };
        let columns = first..(first + self.strip).min(self.width);
        Cell { elements: Shared { ..self.elements }, width: self.width, band, rows, columns }
    }
}

/// Each task gets a part of both.
impl<A: Parts, B: Parts> Parts for (A, B) {
    type Part = (A::Part, B::Part);

    fn count(&self) -> usize {
        self.0.count().max(self.1.count())
    }

    unsafe fn part(&self, index: usize) -> Self::Part {
        // SAFETY: the caller's promise carries over.
        unsafe { (self.0.part(index), self.1.part(index)) }
    }
}

/// The parts of one after those of another, each with the index of the one that it is from.
impl<P: Parts, const N: usize> Parts for [Option<P>; N] {
    type Part = (usize, P::Part);

    fn count(&self) -> usize {
        self.iter().flatten().map(P::count).sum()
    }

    unsafe fn part(&self, mut index: usize) -> Self::Part {
        for (which, parts) in self.iter().enumerate() {
            match parts {
                // SAFETY: distinct indices lead to distinct parts.
                Some(parts) if index < parts.count() => return (which, unsafe { parts.part(index) }),
                _ => index -= parts.as_ref().map_or(0, P::count),
            }
        }
        unreachable!("the index is below the count")
    }
}

/// How many rows of `width` values make light work worth handing to another thread.
pub(super) fn rows_per_task(width: usize) -> usize {
    (16_384 / width.max(1)).max(1)
}
