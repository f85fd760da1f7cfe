/* What passes between the C and the Rust of the engine. src/sys.rs has the same declarations. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* In Rust. */
_Noreturn void engine_fail(void);
uint64_t engine_milliseconds(void);
void engine_random(uint8_t *bytes, size_t size);
void *engine_allocate(size_t size);
void engine_free(void *block);

/* In C. Each calls engine_fail() if it cannot do its job. */
void engine_manufacture(void);
void engine_load(uint8_t *state, uint32_t size);
void engine_reset(void);
uint32_t engine_execute(uint8_t *command, uint32_t size, uint8_t *response);
uint32_t engine_save(uint8_t *state, uint32_t room);
uint32_t engine_public_key(uint32_t hierarchy, uint8_t *template, uint32_t size, uint8_t *key);

/* The size of a response's buffer, and the most that a command may have: snp_abi::tpm::MAX_COMMAND. */
#define ENGINE_MAX_COMMAND 4096

static inline void require(bool condition)
{
    if (!condition)
        engine_fail();
}
