/* What libtpms and OpenSSL's files want of a C library and of the rest of OpenSSL. Rust brings memcpy and its like. */

#include <assert.h>
#include <openssl/err.h>
#include <openssl/rand.h>
#include <stdlib.h>
#include <time.h>

#include "engine.h"

void *malloc(size_t size)
{
    return engine_allocate(size);
}

void free(void *block)
{
    if (block != NULL)
        engine_free(block);
}

int clock_gettime(clockid_t which, struct timespec *now)
{
    /* libtpms takes a time of 0 for a clock that it has not read yet. */
    uint64_t milliseconds = engine_milliseconds() + 1;
    *now = (struct timespec){.tv_sec = milliseconds / 1000, .tv_nsec = milliseconds % 1000 * 1000000};
    return 0;
}

/* libtpms only keeps it for a debugger. */
clock_t clock(void)
{
    return engine_milliseconds() * (CLOCKS_PER_SEC / 1000);
}

/* OpenSSL blinds the points of a curve with these. */
int RAND_bytes_ex(OSSL_LIB_CTX *context, unsigned char *bytes, size_t size, unsigned int strength)
{
    engine_random(bytes, size);
    return 1;
}

int RAND_priv_bytes_ex(OSSL_LIB_CTX *context, unsigned char *bytes, size_t size, unsigned int strength)
{
    return RAND_bytes_ex(context, bytes, size, strength);
}

/* There is no log. Each error is in a return value too. */
void TPMLIB_LogPrintfA(unsigned int indent, const char *format, ...) {}
void ERR_new(void) {}
void ERR_set_debug(const char *file, int line, const char *function) {}
void ERR_set_error(int library, int reason, const char *format, ...) {}
int ERR_set_mark(void) { return 1; }
int ERR_pop_to_mark(void) { return 1; }

void __assert_fail(const char *assertion, const char *file, unsigned int line, const char *function) { engine_fail(); }
void __stack_chk_fail(void) { engine_fail(); }

/* Only a group with a provider's properties calls it. */
char *CRYPTO_strdup(const char *text, const char *file, int line) { engine_fail(); }

/* The table of a curve's methods names these. They work on an EC_KEY, and libtpms makes none. */
#define UNUSED_METHOD(name) void name(void) { engine_fail(); }
UNUSED_METHOD(ossl_ec_key_simple_check_key)
UNUSED_METHOD(ossl_ec_key_simple_generate_key)
UNUSED_METHOD(ossl_ec_key_simple_generate_public_key)
UNUSED_METHOD(ossl_ec_key_simple_oct2priv)
UNUSED_METHOD(ossl_ec_key_simple_priv2oct)
UNUSED_METHOD(ossl_ecdh_simple_compute_key)
UNUSED_METHOD(ossl_ecdsa_simple_sign_setup)
UNUSED_METHOD(ossl_ecdsa_simple_sign_sig)
UNUSED_METHOD(ossl_ecdsa_simple_verify_sig)
