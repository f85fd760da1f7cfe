/* The machine around libtpms's TPM: its power, its lasting state, its commands and its entropy. */

#include "Tpm.h"

#include "ExecCommand_fp.h"
#include "LibtpmsCallbacks.h"
#include "Manufacture_fp.h"
#include "NVMarshal.h"
#include "StateMarshal.h"
#include "engine.h"

/* Each stop without TPM2_Shutdown can cost a try, and libtpms allows only three. */
#define TRIES 32
#define SECONDS_TO_REGAIN_A_TRY 600

static bool unsaved;
static bool in_command;
static void *command_start[5];

void engine_manufacture(void)
{
    require(TPM_Manufacture(TRUE) == 0 && !g_inFailureMode);

    for (UINT32 i = 0; i < gp.pcrAllocated.count; i++) {
        TPMS_PCR_SELECTION *bank = &gp.pcrAllocated.pcrSelections[i];
        if (bank->hash != TPM_ALG_SHA256)
            MemorySet(bank->pcrSelect, 0, sizeof(bank->pcrSelect));
    }
    gp.maxTries = TRIES;
    gp.recoveryTime = SECONDS_TO_REGAIN_A_TRY;
    NV_SYNC_PERSISTENT(pcrAllocated);
    NV_SYNC_PERSISTENT(maxTries);
    NV_SYNC_PERSISTENT(recoveryTime);
}

void engine_load(uint8_t *state, uint32_t size)
{
    INT32 left = size;
    require(PERSISTENT_ALL_Unmarshal(&state, &left) == TPM_RC_SUCCESS && left == 0);
}

/* Powers the TPM on, so that TPM2_Startup(CLEAR) is a TPM Reset. */
void engine_reset(void)
{
    _plat__Signal_PowerOn();
    _plat__Signal_Reset();
    _plat__SetNvAvail();
    require(!g_inFailureMode);

    /* After TPM2_Shutdown(STATE) it would be a Restart, which keeps the null seed and the saved sessions. That
       shutdown stores all that TPM2_Shutdown(CLEAR) does, so it still counts as orderly. */
    if ((gp.orderlyState & TPM_SU_STATE_MASK) == TPM_SU_STATE)
        gp.orderlyState = TPM_SU_CLEAR;
}

uint32_t engine_execute(uint8_t *command, uint32_t size, uint8_t *response)
{
    /* _plat__Fail() comes back here, and the second run answers in failure mode. */
    __builtin_setjmp(command_start);

    uint8_t *answer = response;
    uint32_t answer_size = ENGINE_MAX_COMMAND;
    in_command = true;
    ExecuteCommand(size, command, &answer_size, &answer);
    in_command = false;

    /* Failure mode has a buffer of its own. */
    require(answer_size <= ENGINE_MAX_COMMAND);
    memmove(response, answer, answer_size);
    return answer_size;
}

void _plat__Fail(void)
{
    require(in_command);
    __builtin_longjmp(command_start, 1);
}

/* Returns 0 if the TPM has committed nothing since the last call. */
uint32_t engine_save(uint8_t *state, uint32_t room)
{
    if (!unsaved || g_inFailureMode)
        return 0;
    unsaved = false;

    INT32 left = room;
    PERSISTENT_ALL_Marshal(&state, &left);
    require(left > 0);
    return room - left;
}

int libtpms_plat__NvCommit(void)
{
    unsaved = true;
    return 0;
}

/* For these, libtpms's defaults are right: memory that is always there, and nobody at the machine. */
int libtpms_plat__NVEnable(void) { return LIBTPMS_CALLBACK_FALLTHROUGH; }
int libtpms_plat__IsNvAvailable(void) { return LIBTPMS_CALLBACK_FALLTHROUGH; }
int libtpms_plat__PhysicalPresenceAsserted(BOOL *asserted) { return LIBTPMS_CALLBACK_FALLTHROUGH; }

/* A running TPM is never saved, so none is resumed. */
TPM_RC VolatileLoad(BOOL *restored)
{
    *restored = FALSE;
    return TPM_RC_SUCCESS;
}

int32_t _plat__GetEntropy(unsigned char *entropy, uint32_t amount)
{
    engine_random(entropy, amount);
    return amount;
}

uint32_t TPM2_GetBufferSize(void)
{
    return ENGINE_MAX_COMMAND;
}
