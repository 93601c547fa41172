/* A small training GRU, as one would write it for a microcontroller, with a bug to switch on.
 *
 * It trains the model of goldens/revealing/gru_reset_before: a GRU that resets before the product,
 * a dense layer, mse and SGD. It takes the input, the label and the first weights from the golden,
 * and writes its own trace in the same .info layout.
 *
 *   gru GOLDEN OUT ITERATIONS [--bug]
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef B /* batch, steps, features, units, outputs */
#define B 3
#define T 5
#define F 4
#define U 6
#define O 7
#endif
#define RATE 0.1f
enum { Z = 0, R = U, G = 2 * U }; /* where the update, reset and candidate columns start */

typedef struct { float w[F][3 * U], r[U][3 * U], b[3 * U]; } Gru;
typedef struct { float w[U][O], b[O]; } Dense;

static float x[B][T][F], label[B][T][O], gates[B][T][3 * U], h[B][T][U], y[B][T][O];
static float dx[B][T][F], dh_out[B][T][U], loss;
static const float zero_state[U];
static Gru gru, d_gru;
static Dense dense, d_dense;
static int bug;

static float sigmoid(float a) { return 1 / (1 + expf(-a)); }

static void gru_step(const float *in, const float *prev, float *gate, float *next) {
  for (int j = 0; j < 3 * U; j++) { /* the gates come first, so r is ready for the candidate */
    float a = gru.b[j];
    for (int i = 0; i < F; i++) a += in[i] * gru.w[i][j];
    for (int i = 0; i < U; i++) a += (j < G ? 1 : gate[R + i]) * prev[i] * gru.r[i][j];
    gate[j] = j < G ? sigmoid(a) : tanhf(a);
  }
  for (int i = 0; i < U; i++) next[i] = gate[Z + i] * prev[i] + (1 - gate[Z + i]) * gate[G + i];
}

/* dh holds the derivative of the new state on entry, and that of the old state on return. */
static void gru_step_back(const float *in, const float *prev, const float *gate, float *dh,
                          float *d_in) {
  float da[3 * U], d_reset_state[U] = {0};
  for (int i = 0; i < U; i++) {
    float z = gate[Z + i], g = gate[G + i];
    da[Z + i] = dh[i] * (prev[i] - g) * z * (1 - z);
    da[G + i] = dh[i] * (1 - z) * (1 - g * g);
  }
  for (int i = 0; i < U; i++) {
    for (int j = G; j < 3 * U; j++) d_reset_state[i] += da[j] * gru.r[i][j];
    da[R + i] = d_reset_state[i] * prev[i] * gate[R + i] * (1 - gate[R + i]);
  }
  for (int i = 0; i < U; i++) {
    float d_prev = d_reset_state[i] * gate[R + i];
    if (bug)
      d_prev = dh[i] * gate[Z + i]; /* one character short */
    else
      d_prev += dh[i] * gate[Z + i];
    for (int j = 0; j < G; j++) d_prev += da[j] * gru.r[i][j];
    dh[i] = d_prev;
  }
  for (int j = 0; j < 3 * U; j++) {
    d_gru.b[j] += da[j];
    for (int i = 0; i < U; i++) d_gru.r[i][j] += (j < G ? 1 : gate[R + i]) * prev[i] * da[j];
    for (int i = 0; i < F; i++) {
      d_gru.w[i][j] += in[i] * da[j];
      d_in[i] += da[j] * gru.w[i][j];
    }
  }
}

/* The dense layer and the loss at one step, forward and backward. */
static void head(const float *in, const float *target, float *out, float *d_in) {
  for (int j = 0; j < O; j++) {
    out[j] = dense.b[j];
    for (int i = 0; i < U; i++) out[j] += in[i] * dense.w[i][j];
    float error = out[j] - target[j], dy = 2 * error / (B * T * O);
    loss += error * error / (B * T * O);
    d_dense.b[j] += dy;
    for (int i = 0; i < U; i++) {
      d_dense.w[i][j] += in[i] * dy;
      d_in[i] += dy * dense.w[i][j];
    }
  }
}

static void descend(void *weights, const void *gradients, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(float); i++)
    ((float *)weights)[i] -= RATE * ((const float *)gradients)[i];
}

#define CLEAR(v) memset(&v, 0, sizeof v)
static void train_once(void) {
  CLEAR(dx), CLEAR(dh_out), CLEAR(d_gru), CLEAR(d_dense), CLEAR(loss);
  for (int n = 0; n < B; n++) {
    for (int t = 0; t < T; t++) {
      gru_step(x[n][t], t ? h[n][t - 1] : zero_state, gates[n][t], h[n][t]);
      head(h[n][t], label[n][t], y[n][t], dh_out[n][t]);
    }
    float dh[U] = {0};
    for (int t = T - 1; t >= 0; t--) {
      for (int i = 0; i < U; i++) dh[i] += dh_out[n][t][i];
      gru_step_back(x[n][t], t ? h[n][t - 1] : zero_state, gates[n][t], dh, dx[n][t]);
    }
  }
  descend(&gru, &d_gru, sizeof gru);
  descend(&dense, &d_dense, sizeof dense);
}

#define READ(v) (fread(&v, sizeof v, 1, golden) == 1)
#define WRITE(v) fwrite(&v, sizeof v, 1, out)
int main(int argc, char **argv) {
  FILE *golden = argc > 3 ? fopen(argv[1], "rb") : NULL, *out = golden ? fopen(argv[2], "wb") : NULL;
  if (!out || !(READ(x) && READ(label) && READ(gru) && READ(dense))) {
    fprintf(stderr, "usage: gru GOLDEN OUT ITERATIONS [--bug]\n");
    return 1;
  }
  bug = argc > 4 && !strcmp(argv[4], "--bug");
  WRITE(x), WRITE(label), WRITE(gru), WRITE(dense);
  for (int left = atoi(argv[3]); left > 0; left--) {
    train_once();
    /* Per layer: output, dx, gradients, new weights. Then the loss. */
    WRITE(x), WRITE(dx);
    WRITE(h), WRITE(dx), WRITE(d_gru), WRITE(gru);
    WRITE(y), WRITE(dh_out), WRITE(d_dense), WRITE(dense);
    WRITE(loss);
  }
  return fclose(out) != 0;
}
