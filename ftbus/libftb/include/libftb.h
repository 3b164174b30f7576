/* The Fault Tolerance Backplane's interface (FTB 0.6.2, API 0.5), carried by ftbus.
 *
 * Names, layouts and numbers are FTB's, so programs built against the original need no rebuild.
 * FTB_EVENT_NORMAL, FTB_EVENT_RESPONSE and FTB_MAX_SUBSCRIPTION_STR stay undefined on purpose:
 * MVAPICH2 and Open MPI define them. Every function may be called from any thread.
 */
#ifndef LIBFTB_H
#define LIBFTB_H

#include <stdint.h>
#include <sys/types.h>
#include <unistd.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FTB_VERSION "0.6.2"
#define FTB_NUMVERSION 602300

#define FTB_SUCCESS 0
#define FTB_ERR_GENERAL (-1)
#define FTB_ERR_EVENTSPACE_FORMAT (-2)
#define FTB_ERR_SUBSCRIPTION_STYLE (-3)
#define FTB_ERR_INVALID_VALUE (-4)
#define FTB_ERR_DUP_CALL (-5)
#define FTB_ERR_NULL_POINTER (-6)
#define FTB_ERR_NOT_SUPPORTED (-7)
#define FTB_ERR_INVALID_FIELD (-8)
#define FTB_ERR_INVALID_HANDLE (-9)
#define FTB_ERR_DUP_EVENT (-10)
#define FTB_ERR_INVALID_SCHEMA_FILE (-11)
#define FTB_ERR_INVALID_EVENT_NAME (-12)
#define FTB_ERR_INVALID_EVENT_TYPE (-13)
#define FTB_ERR_SUBSCRIPTION_STR (-14)
#define FTB_ERR_FILTER_ATTR (-15)
#define FTB_ERR_FILTER_VALUE (-16)
#define FTB_GOT_NO_EVENT (-17)
#define FTB_FAILURE (-18)
#define FTB_ERR_INVALID_PARAMETER (-19)
#define FTB_ERR_NETWORK_GENERAL (-20)
#define FTB_ERR_NETWORK_NO_ROUTE (-21)

/* The sizes of strings include their NUL. */
#define FTB_MAX_CLIENTSCHEMA_VER 8
#define FTB_MAX_EVENTSPACE 64
#define FTB_MAX_CLIENT_NAME 16
#define FTB_MAX_CLIENT_JOBID 16
#define FTB_MAX_EVENT_NAME 32
#define FTB_MAX_SEVERITY 16
#define FTB_MAX_HOST_ADDR 64
#define FTB_MAX_PID_TIME 32
#define FTB_MAX_SUBSCRIPTION_STYLE 32
#define FTB_MAX_PAYLOAD_DATA 368

#define FTB_DEFAULT_POLLING_Q_LEN 64
#define FTB_EVENT_SIZE 720

#define FTB_SUBSCRIPTION_NONE 0x0
#define FTB_SUBSCRIPTION_POLLING 0x1
#define FTB_SUBSCRIPTION_NOTIFY 0x2

#define FTB_ERR_HANDLE_NONE 0x0
#define FTB_ERR_HANDLE_NOTIFICATION 0x1
#define FTB_ERR_HANDLE_RECOVER 0x2

typedef char FTB_client_schema_ver_t[FTB_MAX_CLIENTSCHEMA_VER];
typedef char FTB_eventspace_t[FTB_MAX_EVENTSPACE];
typedef char FTB_client_name_t[FTB_MAX_CLIENT_NAME];
typedef char FTB_client_jobid_t[FTB_MAX_CLIENT_JOBID];
typedef char FTB_event_name_t[FTB_MAX_EVENT_NAME];
typedef char FTB_severity_t[FTB_MAX_SEVERITY];
typedef char FTB_hostip_t[FTB_MAX_HOST_ADDR];
typedef char FTB_pid_starttime_t[FTB_MAX_PID_TIME];
typedef char FTB_subscription_style_t[FTB_MAX_SUBSCRIPTION_STYLE];

typedef struct FTB_client {
    FTB_client_schema_ver_t client_schema_ver; /* never read */
    FTB_eventspace_t event_space;              /* region.category.component */
    FTB_client_name_t client_name;
    FTB_client_jobid_t client_jobid;
    /* The text "FTB_SUBSCRIPTION_" and NONE, POLLING, NOTIFY or BOTH. */
    FTB_subscription_style_t client_subscription_style;
    int client_polling_queue_len; /* 0 or less: FTB_DEFAULT_POLLING_Q_LEN */
} FTB_client_t;

typedef struct FTB_event_info {
    FTB_event_name_t event_name;
    FTB_severity_t severity; /* info, warning, error or fatal */
} FTB_event_info_t;

typedef struct FTB_event_properties {
    uint8_t event_type; /* 1, or 2 for a response, whose payload starts with an event handle */
    char event_payload[FTB_MAX_PAYLOAD_DATA];
} FTB_event_properties_t;

typedef struct FTB_location_id {
    FTB_hostip_t hostname; /* the node's name */
    FTB_pid_starttime_t pid_starttime;
    pid_t pid;
} FTB_location_id_t;

typedef struct FTB_receive_event_info {
    FTB_eventspace_t event_space;
    FTB_event_name_t event_name;
    FTB_severity_t severity;
    FTB_client_jobid_t client_jobid;
    FTB_client_name_t client_name;
    uint8_t client_extension;
    uint16_t seqnum;
    FTB_location_id_t incoming_src;
    uint8_t event_type;
    char event_payload[FTB_MAX_PAYLOAD_DATA];
} FTB_receive_event_t;

typedef struct FTB_client_id {
    FTB_eventspace_t region;
    FTB_eventspace_t comp_cat;
    FTB_eventspace_t comp;
    FTB_client_name_t client_name;
    uint8_t ext;
} FTB_client_id_t;

typedef struct FTB_client_handle {
    uint8_t valid;
    FTB_client_id_t client_id;
} FTB_client_handle_t;

typedef struct FTB_id {
    FTB_location_id_t location_id;
    FTB_client_id_t client_id;
} FTB_id_t;

typedef struct FTB_event {
    FTB_eventspace_t region;
    FTB_eventspace_t comp_cat;
    FTB_eventspace_t comp;
    FTB_event_name_t event_name;
    FTB_severity_t severity;
    FTB_client_jobid_t client_jobid;
    FTB_client_name_t client_name;
    FTB_hostip_t hostname;
    uint16_t seqnum;
    uint8_t event_type;
    char event_payload[FTB_MAX_PAYLOAD_DATA];
} FTB_event_t;

typedef struct FTB_subscribe_handle {
    FTB_client_handle_t client_handle;
    FTB_event_t subscription_event;
    uint8_t subscription_type;
    uint8_t valid;
} FTB_subscribe_handle_t;

typedef struct FTB_event_handle {
    FTB_event_name_t event_name;
    FTB_severity_t severity;
    FTB_client_id_t client_id;
    uint16_t seqnum;
    FTB_location_id_t location_id;
} FTB_event_handle_t;

/* Succeeds with or without a bus. The library keeps trying to reach one. */
int FTB_Connect(const FTB_client_t *client_info, FTB_client_handle_t *client_handle);

/* Adds the events of schema_file or, if that is NULL, of the array. */
int FTB_Declare_publishable_events(FTB_client_handle_t client_handle, const char *schema_file,
                                   const FTB_event_info_t *event_info, int num_events);

/* Queues a declared event. event_properties may be NULL. */
int FTB_Publish(FTB_client_handle_t client_handle, const char *event_name,
                const FTB_event_properties_t *event_properties, FTB_event_handle_t *event_handle);

/* With a NULL callback, events wait for FTB_Poll_event. */
int FTB_Subscribe(FTB_subscribe_handle_t *subscribe_handle, FTB_client_handle_t client_handle,
                  const char *subscription_str, int (*callback)(FTB_receive_event_t *, void *),
                  void *arg);

int FTB_Unsubscribe(FTB_subscribe_handle_t *subscribe_handle);

/* Never waits: FTB_GOT_NO_EVENT if there is none. */
int FTB_Poll_event(FTB_subscribe_handle_t shandle, FTB_receive_event_t *receive_event);

/* Waits, for a bounded time, until what was published is on the agent's disk. So does exit(). */
int FTB_Disconnect(FTB_client_handle_t client_handle);

int FTB_Get_event_handle(const FTB_receive_event_t receive_event, FTB_event_handle_t *event_handle);

/* FTB_SUCCESS if both name the same event, else FTB_FAILURE. */
int FTB_Compare_event_handles(const FTB_event_handle_t event_handle1,
                              const FTB_event_handle_t event_handle2);

#ifdef __cplusplus
}
#endif

#endif
