"""@task calls, and the recording of model, tool and task calls for replay."""
