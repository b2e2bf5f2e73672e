// Winograd's F(2 x 2, 3 x 3): 16 multiplications for a square of four pixels, not 36. Follows convolutions.h.
//
// No result depends on a pixel outside its own window. A NaN or an infinity in that window or in the filter makes
// it NaN or infinite too. Its batch is then computed again directly, which tells the two apart.

namespace tf::convolution {

constexpr i64 POINTS = 16;
constexpr i64 BATCH = 6 * TILE_ROWS;           // squares whose products stay in cache
constexpr i64 SPAN = 64;                  // filters whose sums go to the epilogue together
constexpr i64 KEPT_WEIGHTS = 256 << 10;   // floats; a thread transforms up to this many once for all its squares
constexpr i64 KEPT_SQUARES = 1152 << 10;  // floats of transformed squares, which share a transform of more weights

// From [tap][size] to [point][size].
TF_ONCE void transform_weights(const f32* from, i64 size, f32* to, i64 step) {
  for (i64 at = 0; at < size; at += LANES) {
    Vec g[4][3];
    TF_EACH(x, 3) {
      const f32* column = from + x * size + at;
      const Vec top = (UnalignedVec&)column[0], middle = (UnalignedVec&)column[3 * size], bottom = (UnalignedVec&)column[6 * size];
      const Vec ends = top + bottom;
      g[0][x] = top, g[1][x] = (ends + middle) * 0.5f, g[2][x] = (ends - middle) * 0.5f, g[3][x] = bottom;
    }
    f32* point = to + at;
    TF_EACH(y, 4) {
      const Vec ends = g[y][0] + g[y][2];
      const Vec u[4] = {g[y][0], (ends + g[y][1]) * 0.5f, (ends - g[y][1]) * 0.5f, g[y][2]};
      TF_EACH(x, 4) *(UnalignedVec*)point = u[x], point += step;
    }
  }
}

// From the 4 x 4 pixels behind a square to [point][channel].
TF_ONCE void transform_square(const Problem& p, const f32* image, i64 top, i64 left, const f32* zeros, f32* to, i64 step) {
  const f32* from[4][4];
  for (i64 y = 0; y < 4; ++y)
    for (i64 x = 0; x < 4; ++x) {
      const bool is_inside = p.down.has(top + y) && p.across.has(left + x);
      from[y][x] = is_inside ? image + (top + y) * p.down.step + (left + x) * p.across.step : zeros;
    }
  for (i64 next = 0; next < p.channels; next += LANES) {
    const i64 at = minimum(next, p.channels - LANES);
    Vec d[4][4];
    TF_EACH(y, 4) {
      const Vec a = (UnalignedVec&)from[y][0][at], b = (UnalignedVec&)from[y][1][at], c = (UnalignedVec&)from[y][2][at];
      d[y][0] = a - c, d[y][1] = b + c, d[y][2] = c - b, d[y][3] = b - (UnalignedVec&)from[y][3][at];
    }
    TF_EACH(x, 4) {
      const Vec v[4] = {d[0][x] - d[2][x], d[1][x] + d[2][x], d[2][x] - d[1][x], d[1][x] - d[3][x]};
      TF_EACH(y, 4) (UnalignedVec&)to[(4 * y + x) * step + at] = v[y];
    }
  }
}

// From [square][point][filter] to [row][pixel][filter]. Returns zeros if all are finite.
TF_ONCE Vec transform_products(const f32* from, i64 step, i64 squares, i64 vectors, f32* to) {
  Vec check = {};
  for (i64 square = 0; square < squares; ++square)
    for (i64 j = 0; j < vectors; ++j) {
      const UnalignedVec* m = (const UnalignedVec*)(from + square * step) + j;
      Vec s[2][4], all = {};
      TF_EACH(x, 4) {
        const Vec b = m[(4 + x) * TILE_VECTORS], c = m[(8 + x) * TILE_VECTORS];
        s[0][x] = m[x * TILE_VECTORS] + b + c, s[1][x] = b - c - m[(12 + x) * TILE_VECTORS];
      }
      TF_EACH(y, 2) {
        const Vec left = s[y][0] + s[y][1] + s[y][2], right = s[y][1] - s[y][2] - s[y][3];
        f32* pair = to + (y * BATCH + square) * 2 * SPAN + j * LANES;
        (UnalignedVec&)pair[0] = left, (UnalignedVec&)pair[SPAN] = right;
        all += left + right;
      }
      check += all - all;
    }
  return check;
}

// One thread's share. The squares are cut into batches, and a task is some batches for a span of panels.
struct Winograd {
  // The steps through memory are a line longer than needed, or all points would share one set of the cache.
  static constexpr i64 PRODUCT_STEP = (POINTS + 1) * TILE_WIDTH, SUMS = 4 * BATCH * SPAN;

  const Problem& p;
  const i64 threads, down = ceil_div(p.down.count, 2), across = ceil_div(p.across.count, 2);
  const i64 squares = p.batch * down * across, tiles = ceil_div(squares, TILE_ROWS), batches = ceil_div(tiles, BATCH / TILE_ROWS);
  const i64 panels = count_panels(p);
  const bool keeps_weights = panels * POINTS * p.channels * TILE_WIDTH <= KEPT_WEIGHTS;
  const i64 fitting = keeps_weights ? 1 : maximum<i64>(KEPT_SQUARES / (POINTS * BATCH * p.channels), 1);
  const i64 parts = ceil_div(batches, fitting), span = keeps_weights ? SPAN / TILE_WIDTH : 1;
  const i64 spans = ceil_div(panels, span), tasks = parts * spans;
  const i64 weight_step = p.channels * TILE_WIDTH + 16, square_step = ceil_div(batches, parts) * BATCH * p.channels + 16;
  const i64 weight_floats = (keeps_weights ? panels : 1) * POINTS * weight_step;
  Panels direct{p, 1};
  Scratch scratch{weight_floats + POINTS * square_step + BATCH * PRODUCT_STEP + SUMS};
  f32 *const weights = scratch.take(weight_floats), *const transformed = scratch.take(POINTS * square_step);
  f32 *const products = scratch.take(BATCH * PRODUCT_STEP), *const sums = scratch.take(SUMS);
  Ahead ahead;
  int fault = 0;

  TF_INLINE bool has_memory() const { return scratch.memory && direct.scratch.memory; }
  TF_INLINE i64 first_square(i64 batch) const { return tiles * batch / batches * TILE_ROWS; }
  TF_INLINE f32* weights_of(i64 panel) const { return weights + (keeps_weights ? panel * POINTS * weight_step : 0); }

  int run(i64 start, i64 stop) {
    for (i64 task = start; task < stop; ++task) {
      const i64 part = task / spans, first = task % spans * span, end = minimum(first + span, panels);
      const i64 earliest = batches * part / parts, past = batches * (part + 1) / parts;
      const i64 base = first_square(earliest), limit = task == start || first == 0 ? first_square(past) : base;
      for (i64 i = base; i < limit; ++i) {
        const i64 square = minimum(i, squares - 1), row = square / across;
        const i64 top = p.down.start(row % down * 2), left = p.across.start(square % across * 2);
        f32* to = transformed + (i - base) * p.channels;
        transform_square(p, p.image + row / down * p.image_step, top, left, direct.zeros, to, square_step);
      }
      for (i64 j = first; (!keeps_weights || task < start + spans) && j < end; ++j) {
        const Panel panel = panel_at(p, j);
        pack(p, panel, direct.weights);
        transform_weights(direct.weights, p.channels * panel.vectors * LANES, weights_of(j), weight_step);
      }
      const i64 steps = (first_square(past) - base) / TILE_ROWS * POINTS * p.channels;
      ahead.aim(p, end, keeps_weights ? end : minimum(end + 1, panels), steps);
      for (i64 batch = earliest; batch < past; ++batch) {
        const i64 square = first_square(batch), count = minimum(first_square(batch + 1), squares) - square;
        if (multiply(transformed + (square - base) * p.channels, count, first, end))
          finish(square, count, first * TILE_WIDTH, minimum(end * TILE_WIDTH, p.filters));
        else
          for (i64 j = first; j < end; ++j) direct.take(j, j + 1), finish(square, count, 0, 0);
      }
    }
    return fault;
  }

  // Fills `sums` for some transformed squares and some panels. Returns whether all are finite.
  TF_APART bool multiply(const f32* from, i64 count, i64 first, i64 end) {
    const f32* rows[TILE_ROWS];
    TF_EACH(i, TILE_ROWS) rows[i] = from + i * p.channels;
    Vec check = {};
    for (i64 j = first; j < end; ++j) {
      const i64 vectors = panel_at(p, j).vectors;
      for (i64 point = 0; point < POINTS; ++point)
        for (i64 i = 0; i < count; i += TILE_ROWS)
          tile_of(vectors)(rows, 1, p.channels, point * square_step + i * p.channels,
                           weights_of(j) + point * weight_step, ahead,
                           products + i * PRODUCT_STEP + point * TILE_WIDTH, PRODUCT_STEP);
      check += transform_products(products, PRODUCT_STEP, count, vectors, sums + (j - first) * TILE_WIDTH);
    }
    return are_finite((const f32*)&check, 1);
  }

  // Hands the pixels of some squares to the epilogue: from `sums` for these filters, or if none, through `direct`.
  TF_APART void finish(i64 square, i64 count, i64 filter, i64 end) {
    for (i64 i = 0, length; i < count; i += length) {
      const i64 row = (square + i) / across, x = (square + i) % across * 2, top = row % down * 2;
      length = minimum(count - i, across - x / 2);
      const i64 pixels = minimum(2 * length, p.across.count - x);
      for (i64 y = 0; y < minimum<i64>(2, p.down.count - top); ++y) {
        const i64 pixel = (row / down * p.down.count + top + y) * p.across.count + x;
        if (filter == end) fault |= direct.multiply(pixel, pixel + pixels);
        else fault |= p.finish(sums + (y * BATCH + i) * 2 * SPAN, SPAN, pixel, pixels, filter, end - filter);
      }
    }
  }
};

// For 3 x 3 taps side by side. It pays if enough squares share each transformed weight, and few overhang the result.
TF_ONCE int winograd(const Problem& p, i64 threads) {
  const i64 squares = p.batch * ceil_div(p.down.count, 2) * ceil_div(p.across.count, 2);
  const bool pays = minimum(p.channels, p.filters) >= maximum(LANES, 16) && squares >= 4 * TILE_ROWS &&
                    3 * squares <= p.pixels();
  return pays ? share_out<Winograd>(p, threads) : direct(p, threads);
}

}  // namespace tf::convolution
