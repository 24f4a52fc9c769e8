EXTENSION = replicate
MODULE_big = replicate
PGFILEDESC = "replicate - transactional replication"

top := $(dir $(firstword $(MAKEFILE_LIST)))
version := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" $(top)replicate.control)
VPATH = $(top)

OBJS = $(patsubst $(top)%.c,%.o,$(wildcard $(top)src/*.c $(top)src/*/*.c))
DATA_built = replicate--$(version).sql
DATA = $(patsubst $(top)%,%,$(wildcard $(top)src/sql/upgrade/*.sql))

# The extension script, in the order in which it is joined.
in_folder = $(sort $(patsubst $(top)src/sql/%,%,$(wildcard $(top)src/sql/$(1)/*.sql)))
SCRIPT_PARTS = $(addprefix $(top)src/sql/, \
	tables.sql distributor/tables.sql pull/tables.sql writer_tables.sql queue.sql internal.sql history.sql \
	$(call in_folder,script) \
	setup.sql names.sql options.sql filters.sql articles.sql offers.sql \
	$(call in_folder,ddl) sequences.sql publications.sql article_options.sql article_calls.sql \
	templates.sql views.sql status.sql subscriptions.sql capture.sql \
	validation.sql retrieve.sql resync.sql browse.sql skip.sql alignment.sql refresh_schema.sql snapshots.sql \
	schedules.sql $(call in_folder,recovery) $(filter-out pull/tables.sql,$(call in_folder,pull)) \
	definitions.sql $(call in_folder,switchover) $(call in_folder,writers) \
	$(addprefix distributor/, outlet.sql mirror.sql publishers.sql) \
	cascades.sql topology.sql insulation.sql privileges.sql)

PG_CPPFLAGS = -I$(top)src -I$(libpq_srcdir)
SHLIB_LINK_INTERNAL = $(libpq)
SHLIB_LINK = -llz4 $(if $(filter linux,$(PORTNAME)),-Xlinker --version-script=$(top)src/exports.map)

# Nothing here is worth inlining into a query, and bitcode would double the time of a build.
override with_llvm = no

PG_CONFIG ?= pg_config

# These install what they need, so they must get by without PGXS.
tasks = test demo bench soak fuzz sanitize lint format dist deb distcheck

ifneq ($(filter-out $(tasks),$(or $(MAKECMDGOALS),all)),)
PGXS := $(shell $(PG_CONFIG) --pgxs)
ifeq ($(wildcard $(PGXS)),)
$(error PGXS not found: install PostgreSQL's server development files, or set PG_CONFIG)
endif
include $(PGXS)
endif

$(OBJS): $(wildcard $(top)src/*.h $(top)src/*/*.h) | object-folders

.PHONY: object-folders
object-folders:
	@mkdir -p $(sort $(dir $(OBJS)))

$(DATA_built): $(SCRIPT_PARTS)
	cat $^ > $@

# Each script describes the variables that it takes.
.PHONY: $(tasks)
$(tasks):
	@PG_CONFIG='$(PG_CONFIG)' bash $(top)test/scripts/$@.sh
