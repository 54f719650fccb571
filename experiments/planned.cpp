// The two-layer one-hot model at its last position, and its gradient, for planned.py.
// It never forms the first layer's output h, which is only ever read (h q) or mixed (p h).
#include <cmath>
#include <cstring>
constexpr int B = 64, V = 3, D = 47, H = 2;
typedef float lanes __attribute__((vector_size(64)));
struct v { lanes k[4]; };  // a number for each of the B sequences
#define K for (int k = 0; k < 4; k++)
#define FOR(i, n) for (int i = 0; i < (n); i++)
inline v operator+(v a, const v& b) { K a.k[k] += b.k[k]; return a; }
inline v operator-(v a, const v& b) { K a.k[k] -= b.k[k]; return a; }
inline v operator*(v a, const v& b) { K a.k[k] *= b.k[k]; return a; }
inline v operator*(v a, float b) { K a.k[k] *= b; return a; }
inline v operator+(v a, float b) { K a.k[k] += b; return a; }
inline void operator+=(v& a, const v& b) { K a.k[k] += b.k[k]; }
inline float sum(const v& a) {
  lanes l = a.k[0] + a.k[1] + a.k[2] + a.k[3];
  l += __builtin_shufflevector(l, l, 8,9,10,11,12,13,14,15,0,1,2,3,4,5,6,7);
  l += __builtin_shufflevector(l, l, 4,5,6,7,0,1,2,3,0,0,0,0,0,0,0,0);
  return (l[0] + l[1]) + (l[2] + l[3]);
}
typedef float Matrix[D][D];
struct Pair { v p[D], q[D], mixed[H][D], read[H][D]; };  // one use of p h q
static int T;
static v X[D][V], P[H][D * D / 2], last[D], z[H][D], out[D], dq[H][D], dout[D];
static Pair pairs[1 + 2 * H];
static Matrix circuits[4][H], grads[4][H];
static Matrix *QK1 = circuits[0], *OV1 = circuits[1], *QK2 = circuits[2], *OV2 = circuits[3];
static Matrix *dQK1 = grads[0], *dOV1 = grads[1], *dQK2 = grads[2], *dOV2 = grads[3];
inline v* row(int h, int t) { return P[h] + t * (t + 1) / 2; }

static void softmax(v* s, int n) {
  v top = s[0], total{};
  FOR(i, n) K top.k[k] = top.k[k] > s[i].k[k] ? top.k[k] : s[i].k[k];
  FOR(i, n) s[i] = s[i] - top;
  float* f = (float*)s;
  FOR(i, n * B) f[i] = expf(fmaxf(f[i], -80));
  FOR(i, n) total += s[i];
  K total.k[k] = 1 / total.k[k];
  FOR(i, n) s[i] = s[i] * total;
}
static void unsoftmax(const v* p, v* d, int n) {
  v mean{};
  FOR(i, n) mean += p[i] * d[i];
  FOR(i, n) d[i] = p[i] * (d[i] - mean);
}
template <bool transposed> void add_product(v* y, const v* x, Matrix W) {  // y += x W
  int j = 0;
  auto w = [&](int i, int j) { return transposed ? W[j][i] : W[i][j]; };
  for (; j + 4 <= D; j += 4) {
    v a = y[j], b = y[j + 1], c = y[j + 2], d = y[j + 3];
    FOR(i, D) { v e = x[i]; a += e * w(i, j); b += e * w(i, j + 1); c += e * w(i, j + 2); d += e * w(i, j + 3); }
    y[j] = a; y[j + 1] = b; y[j + 2] = c; y[j + 3] = d;
  }
  for (; j < D; j++) { v a = y[j]; FOR(i, D) a += x[i] * w(i, j); y[j] = a; }
}
template <bool left, bool right> void multiply(Matrix c, Matrix a, Matrix b) {  // either transposed
  v rows[D] = {}, result[D] = {};
  FOR(i, D) FOR(j, D) ((float*)&rows[i])[j] = right ? b[j][i] : b[i][j];
  add_product<!left>(result, rows, a);
  FOR(i, D) memcpy(c[i], &result[i], sizeof c[i]);
}
static void clear(v* a) { memset(a, 0, D * sizeof(v)); }
static void spread(v* u, const v* r) {  // u[s] = embedding[s] . r
  FOR(s, T) u[s] = r[V + s] + r[0] * X[s][0] + r[1] * X[s][1] + r[2] * X[s][2];
}
static void gather(v* r, const v* p) {  // r = p . embedding
  clear(r);
  FOR(s, T) { r[V + s] = p[s]; FOR(c, V) r[c] += p[s] * X[s][c]; }
}
static void mix(v* result, Pair& a) {  // p h
  gather(result, a.p);
  FOR(h, H) {
    v through[D] = {};
    FOR(t, T) { v p = a.p[t], *r = row(h, t); FOR(s, t + 1) through[s] += p * r[s]; }
    gather(a.mixed[h], through);
    add_product<false>(result, a.mixed[h], OV1[h]);
  }
}
static void read(v* result, Pair& a) {  // h q
  if (result) spread(result, a.q);
  FOR(h, H) {
    v r[D] = {};
    add_product<true>(r, a.q, OV1[h]);
    spread(a.read[h], r);
    if (result) FOR(t, T) { v e = result[t], *p = row(h, t); FOR(s, t + 1) e += p[s] * a.read[h][s]; result[t] = e; }
  }
}

extern "C" void forward(int length, long* x, float* y, Matrix** w) {  // w: Q, K, V, O, twice
  T = length;
  FOR(c, 4) FOR(h, H) (c % 2 ? multiply<0, 0> : multiply<0, 1>)(circuits[c][h], w[2 * c][h], w[2 * c + 1][h]);
  FOR(t, T) FOR(c, V) FOR(b, B) ((float*)&X[t][c])[b] = x[b * T + t] == c;
  FOR(h, H) FOR(t, T) {
    auto W = QK1[h];
    auto q = [&](int j) { return X[t][0] * W[0][j] + X[t][1] * W[1][j] + X[t][2] * W[2][j] + W[V + t][j]; };
    v q0 = q(0), q1 = q(1), q2 = q(2), *r = row(h, t);
    FOR(s, t + 1) r[s] = q(V + s) + q0 * X[s][0] + q1 * X[s][1] + q2 * X[s][2];
    softmax(r, t + 1);
  }
  clear(pairs[0].p);
  pairs[0].p[T - 1] = v{} + 1.f;
  mix(last, pairs[0]);
  FOR(i, D) out[i] = last[i];
  FOR(g, H) {
    Pair &key = pairs[1 + g], &value = pairs[1 + H + g];
    clear(key.q);
    add_product<false>(key.q, last, QK2[g]);
    read(value.p, key);
    softmax(value.p, T);
    mix(z[g], value);
    add_product<false>(out, z[g], OV2[g]);
  }
  memcpy(y, out, sizeof out);
}

extern "C" void backward(float* dy, Matrix** w, Matrix** dw) {
  memcpy(dout, dy, sizeof dout);
  FOR(i, D) pairs[0].q[i] = dout[i];
  FOR(g, H) {
    Pair &key = pairs[1 + g], &value = pairs[1 + H + g];
    clear(value.q);
    add_product<true>(value.q, dout, OV2[g]);
    read(key.p, value);
    unsoftmax(value.p, key.p, T);
    mix(dq[g], key);
    add_product<true>(pairs[0].q, dq[g], QK2[g]);
    FOR(i, D) FOR(j, D) dOV2[g][i][j] = sum(z[g][i] * dout[j]), dQK2[g][i][j] = sum(last[i] * dq[g][j]);
  }
  read(nullptr, pairs[0]);
  FOR(h, H) {
    FOR(i, D) FOR(j, D) { v e{}; for (Pair& a : pairs) e += a.mixed[h][i] * a.q[j]; dOV1[h][i][j] = sum(e); }
    v by_token[V][D] = {};
    memset(dQK1[h], 0, sizeof(Matrix));
    FOR(t, T) {
      v d[D], r[D];
      FOR(s, t + 1) { v e{}; for (Pair& a : pairs) e += a.p[t] * a.read[h][s]; d[s] = e; }
      unsoftmax(row(h, t), d, t + 1);
      FOR(c, V) { v e{}; FOR(s, t + 1) e += d[s] * X[s][c]; r[c] = e; }
      FOR(s, t + 1) r[V + s] = d[s];
      FOR(j, V + t + 1) { dQK1[h][V + t][j] = sum(r[j]); FOR(c, V) by_token[c][j] += X[t][c] * r[j]; }
    }
    FOR(c, V) FOR(j, D) dQK1[h][c][j] = sum(by_token[c][j]);
  }
  FOR(c, 4) FOR(h, H) {
    auto d = grads[c][h], a = w[2 * c][h], b = w[2 * c + 1][h];
    if (c % 2) multiply<0, 1>(dw[2 * c][h], d, b), multiply<1, 0>(dw[2 * c + 1][h], a, d);
    else multiply<0, 0>(dw[2 * c][h], d, b), multiply<1, 0>(dw[2 * c + 1][h], d, a);
  }
}
